"""Images within messages, in the forms of OpenAI, vLLM, transformers and TRL."""

from collections.abc import Mapping, Sequence
from typing import Any

from onefit.data.chat import ImagePart, Message, is_conversation
from onefit.errors import OnefitError

_TYPES = ("image", "image_url", "image_pil")
_SOURCE_KEYS = (*_TYPES, "url", "path")


def _content_key(message: Mapping[str, Any]) -> str:
    return "value" if message.get("content") is None and "value" in message else "content"


def _parts_of(message: object) -> list[Any]:
    content = message.get(_content_key(message)) if isinstance(message, Mapping) else None
    return content if isinstance(content, list) else []


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def _source_of(part: Mapping[str, Any]) -> object:
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source.get("url") if isinstance(source, Mapping) and "url" in source else source


def has_image_parts(messages: Any) -> bool:
    return is_conversation(messages) and any(_is_image(part) for each in messages for part in _parts_of(each))


def mark_images(messages: Any, given: Sequence[object] | None = ()) -> Any:
    """The messages with their images as `ImagePart`s, which `read_messages` takes.

    Parts that have no image of their own take those that are `given`, in turn. With no such part, these go before the
    first user turn's text. None leaves such parts empty.
    """
    if not is_conversation(messages):
        return messages
    waiting = sum(_is_image(part) and _source_of(part) is None for each in messages for part in _parts_of(each))
    if given and not waiting:
        if has_image_parts(messages):
            raise OnefitError(
                "the messages hold their own images, and more were given beside them. Keep one of the two."
            )
        messages = _with_places(messages, len(given))
    elif given is not None and waiting != len(given):
        raise OnefitError(f"the messages have {waiting} places for an image, and {len(given)} images were given.")
    rest = iter(given or ())

    def marked(part: Any) -> object:
        if not _is_image(part):
            return part
        return ImagePart(next(rest, None) if (source := _source_of(part)) is None else source)

    return [
        {**each, _content_key(each): list(map(marked, _parts_of(each)))}
        if any(map(_is_image, _parts_of(each)))
        else each
        for each in messages
    ]


def _with_places(messages: Sequence[Any], count: int) -> list[Any]:
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and (message.get("role") or message.get("from")) in ("user", "human"):
            key = _content_key(message)
            parts = _parts_of(message) or [{"type": "text", "text": message.get(key)}]
            return [*messages[:index], {**message, key: [{"type": "image"}] * count + parts}, *messages[index + 1 :]]
    raise OnefitError("the messages have no user turn to put the images in.")


def sources_in(messages: Sequence[Message]) -> list[object]:
    return [part.source for each in messages for part in _parts_of(each) if isinstance(part, ImagePart)]
