"""The images of requests to an `LLM` or its server."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onefit import _core
from onefit.config.engine import EngineConfig
from onefit.errors import OnefitError, blame
from onefit.images.fetching import MediaSources
from onefit.images.pictures import from_memory
from onefit.images.pixels import PixelCache, describe_tile
from onefit.images.placing import Placement
from onefit.images.processors import ImageProcessor

_USUAL_LIMIT = 32

TEXT_ONLY = (
    "the model is opened for text, and would never see an image. If it has a vision tower, "
    'limit_mm_per_prompt={"image": 4} loads that.'
)


class PromptImages(NamedTuple):
    placement: Placement | None = None
    tiles: Sequence[_core.Image] = ()

    def write(self, text: str) -> str:
        return self.placement.write(text) if self.placement else text

    def expand(self, ids: list[int]) -> list[int]:
        return self.placement.expand(ids)[0] if self.placement else ids


class RequestImages:
    """For one engine."""

    def __init__(self, processor: ImageProcessor, config: EngineConfig) -> None:
        self.processor = processor
        self._limit = config.image_limit() or _USUAL_LIMIT
        self._sources = MediaSources(config.allowed_media_domains or (), config.allowed_local_media_path)
        self._cache = PixelCache(processor)

    def open(self, sources: Sequence[object], max_model_len: int, *, prepares_now: bool) -> PromptImages:
        """Nothing is decoded until all the sizes have passed. A server `prepares_now`, so that no step waits."""
        if len(sources) > self._limit:
            raise OnefitError(f"it has {len(sources)} images, and limit_mm_per_prompt allows {self._limit}.")
        pictures, tokens = [], 0
        for index, source in enumerate(sources):
            with blame(f"image {index}", ValueError):
                pictures.append(from_memory(self._sources.read(source) if isinstance(source, str) else source))
                tiling = self.processor.tiling(*pictures[-1].stored_size)
            if (tokens := tokens + tiling.tiles * tiling.tokens) >= max_model_len:
                raise OnefitError(
                    f"its images take at least {tokens} tokens, and this model's maximum context length is "
                    f"{max_model_len} tokens. Send fewer or smaller ones, or set mm_processor_kwargs."
                )
        tilings, tiles = [], []
        for index, picture in enumerate(pictures):
            with blame(f"image {index}", ValueError):
                image = picture.load()
                tilings.append(tiling := self.processor.tiling(*image.size))
            if prepares_now:
                made = enumerate(self.processor.pixels(image, tiling))
                tiles += [_core.Image(*describe_tile(picture, tiling, tile), pixels) for tile, pixels in made]
            else:
                tiles += self._cache.images(f"image {index}", picture, tiling)
        return PromptImages(Placement(self.processor, tilings), tiles)


def split_prompt(prompt: Any) -> tuple[Any, list[object]]:
    """A prompt of vLLM's without its `multi_modal_data`, and the images in that."""
    if not isinstance(prompt, Mapping) or "multi_modal_data" not in prompt:
        return prompt, []
    data = prompt["multi_modal_data"] or {}
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise OnefitError('multi_modal_data must be {"image": ...}, with one image or a list of them.')
    given = data.get("image")
    images = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    return {key: value for key, value in prompt.items() if key != "multi_modal_data"}, images
