"""How each family resizes a picture and writes it into a text, by transformers' PIL processors.

Those only resize here. The engine normalises the bytes, and cuts them into patches.
"""

import importlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from onefit import _core
from onefit.errors import OnefitError, blame
from onefit.images.pictures import PilImage
from onefit.models.hub import read_json_object
from onefit.models.tokenizer import Tokenizer, require
from onefit.models.towers import TOWERS, has_tower

_MAX_ASPECT_RATIO = 200  # Qwen's.


class Tiling(NamedTuple):
    """What the tower gets of a picture: some tiles of one size."""

    width: int
    height: int
    tokens: int  # Of each.
    rows: int = 0  # If the picture is split. One more tile then shows all of it.
    cols: int = 0

    @property
    def tiles(self) -> int:
        return self.rows * self.cols + 1


class ImageProcessor:
    MODULE: ClassVar[str]
    CLASS: ClassVar[str]
    OPTIONS: ClassVar[tuple[str, ...]] = ()  # Those that `mm_processor_kwargs` may set.
    TOKEN_ID: ClassVar[int]  # If the config names none.

    def __init__(self, config: Mapping[str, Any], settings: dict[str, Any], tokenizer: "Tokenizer | None") -> None:
        self._config, self._tokenizer = config, tokenizer
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It advises installing PyTorch.
        self._module = importlib.import_module(f"transformers.models.{self.MODULE}")
        self._own = getattr(self._module, self.CLASS)(**settings)
        self.token_id = self._id_of("image", self.TOKEN_ID)

    def _id_of(self, name: str, default: int) -> int:
        return int(self._config.get(f"{name}_token_id", self._config.get(f"{name}_token_index", default)))

    def _text_of(self, token_id: int) -> str:
        tokens = require(self._tokenizer).added_tokens_decoder
        if token_id not in tokens:
            raise OnefitError(f"the tokenizer has no special token {token_id}, which the model has for images.")
        return str(tokens[token_id].content)

    def tiling(self, width: int, height: int) -> Tiling:
        raise NotImplementedError

    def max_tokens(self) -> int:
        """Of a tile."""
        return self.tiling(1, 1).tokens

    def marker(self) -> str:
        """What a prompt has where a picture goes."""
        return self._text_of(self.token_id)

    def text(self, tiling: Tiling) -> str:
        """What takes the marker's place. It has the image token once for each tile."""
        return self._text_of(self.token_id)

    def pixels(self, image: PilImage, tiling: Tiling) -> list[bytes]:
        return [image.resize((tiling.width, tiling.height), int(self._own.resample)).tobytes()]

    def vision_options(self) -> _core.VisionOptions:
        own, options = self._own, _core.VisionOptions()
        factor = own.rescale_factor if own.do_rescale else 1
        means, deviations = (
            value if isinstance(value, list | tuple) else [value] * 3
            for value in ((own.image_mean, own.image_std) if own.do_normalize else (0, 1))
        )
        options.pixel_scale = [factor / deviation for deviation in deviations]
        options.pixel_shift = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
        options.max_image_tokens = self.max_tokens()
        return options


class QwenProcessor(ImageProcessor):
    MODULE, CLASS = "qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil"
    OPTIONS = ("max_pixels", "min_pixels", "size")
    TOKEN_ID = 151655

    def __init__(self, config: Mapping[str, Any], settings: dict[str, Any], tokenizer: "Tokenizer | None") -> None:
        # With no size of its own, it would write min_pixels and max_pixels into that of its class.
        size = dict(settings.get("size") or {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280})
        super().__init__(config, settings | {"size": size}, tokenizer)
        self._side = self._own.patch_size * self._own.merge_size
        self._most = self._own.size["longest_edge"]
        self._least = min(self._own.size["shortest_edge"], self._most)

    def tiling(self, width: int, height: int) -> Tiling:
        height, width = self._module.smart_resize(height, width, self._side, self._least, self._most)
        return Tiling(width, height, width * height // self._side**2)

    def max_tokens(self) -> int:
        """A side is never less than one token, and a picture that is made larger is rounded up."""
        most, least = (pixels / self._side**2 for pixels in (self._most, self._least))
        longest = (_MAX_ASPECT_RATIO * least) ** 0.5
        return int(max(most, (_MAX_ASPECT_RATIO * most) ** 0.5, least + longest + least / longest + 1))


class SmolVlmProcessor(ImageProcessor):
    MODULE, CLASS = "idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil"
    OPTIONS = ("do_image_splitting", "size")
    TOKEN_ID = 128257

    def tiling(self, width: int, height: int) -> Tiling:
        side = self._own.max_image_size["longest_edge"]
        tokens = (
            side // self._config["vision_config"].get("patch_size", 32) // self._config.get("scale_factor", 2)
        ) ** 2
        rows, cols = self._grid(width, height, side) if self._own.do_image_splitting else (1, 1)
        return Tiling(side, side, tokens, rows, cols) if rows * cols > 1 else Tiling(side, side, tokens)

    def _grid(self, width: int, height: int, side: int) -> tuple[int, int]:
        """The long side is stretched to whole tiles, and the other with it.

        `get_number_of_image_patches` leaves the second out, and so counts too few unless `size` is whole tiles.
        """
        import numpy as np

        blank = np.empty((0, height, width))
        height, width = self._module.get_resize_output_image_size(blank, self._own.size["longest_edge"])
        along, ratio = math.ceil(max(width, height) / side), width / height
        if width >= height:
            return math.ceil(int(along * side / ratio) / side), along
        return along, math.ceil(int(along * side * ratio) / side)

    def text(self, tiling: Tiling) -> str:
        token, around = self._text_of(self.token_id), "<fake_token_around_image>"
        lines = (
            "".join(f"{around}<row_{row + 1}_col_{col + 1}>{token}" for col in range(tiling.cols))
            for row in range(tiling.rows)
        )
        split = "\n".join(lines) + "\n\n" if tiling.rows else ""
        return f"{split}{around}<global-img>{token}{around}"

    def pixels(self, image: PilImage, tiling: Tiling) -> list[bytes]:
        made = self._own([[image]], do_rescale=False, do_normalize=False, do_pad=False)
        if len(tiles := made["pixel_values"][0]) != tiling.tiles:
            raise OnefitError(f"this release of transformers splits it into {len(tiles)} tiles, not {tiling.tiles}.")
        return [tile.astype("uint8").transpose(1, 2, 0).tobytes() for tile in tiles]


class Gemma3Processor(ImageProcessor):
    MODULE, CLASS = "gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil"
    TOKEN_ID = 262144

    def tiling(self, width: int, height: int) -> Tiling:
        if self._own.do_pan_and_scan:
            raise OnefitError("do_pan_and_scan is not supported.")
        return Tiling(self._own.size["width"], self._own.size["height"], self._config.get("mm_tokens_per_image", 256))

    def marker(self) -> str:
        return self._text_of(self._id_of("boi", 255999))

    def text(self, tiling: Tiling) -> str:
        return f"\n\n{self.marker()}{self._text_of(self.token_id)}{self._text_of(self._id_of('eoi', 256000))}\n\n"


class Gemma4Processor(ImageProcessor):
    MODULE, CLASS = "gemma4.image_processing_pil_gemma4", "Gemma4ImageProcessorPil"
    OPTIONS = ("max_soft_tokens",)
    TOKEN_ID = 258880

    def tiling(self, width: int, height: int) -> Tiling:
        patch, pool = self._own.patch_size, self._own.pooling_kernel_size
        patches = self.max_tokens() * pool**2
        height, width = self._module.get_aspect_ratio_preserving_size(height, width, patch, patches, pool)
        return Tiling(width, height, width * height // (patch * pool) ** 2)

    def max_tokens(self) -> int:
        return int(self._own.max_soft_tokens)

    def text(self, tiling: Tiling) -> str:
        return "".join(map(self._text_of, (self._id_of("boi", 255999), self.token_id, self._id_of("eoi", 258882))))


_PROCESSORS: dict[str, type[ImageProcessor]] = {
    "qwen": QwenProcessor,
    "smolvlm": SmolVlmProcessor,
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
}


def read_settings(folder: Path) -> dict[str, Any] | None:
    """Those of the image processor, in either of the files that may hold them."""
    if (path := folder / "processor_config.json").exists() and (own := read_json_object(path).get("image_processor")):
        return dict(own)
    return read_json_object(path) if (path := folder / "preprocessor_config.json").exists() else None


def split_processor(given: Any) -> tuple[Any, dict[str, Any] | None]:
    """The tokenizer and the image settings of a processor of transformers'. Anything else is passed on."""
    if not (hasattr(given, "image_processor") and hasattr(given, "tokenizer")):
        return given, None
    given.tokenizer.chat_template = given.chat_template or given.tokenizer.chat_template
    return given.tokenizer, json.loads(given.image_processor.to_json_string())


def open_processor(
    folder: Path,
    config: Mapping[str, Any],
    tokenizer: "Tokenizer | None",
    options: Mapping[str, Any] | None,
    settings: dict[str, Any] | None = None,
) -> ImageProcessor:
    """`settings` take the place of the folder's. A tokenizer with no chat template gets the processor's."""
    if not has_tower(config):
        raise OnefitError(
            f"This model takes no images: it has no vision tower of the families {', '.join(sorted(TOWERS))}."
        )
    family = _PROCESSORS[TOWERS[config["model_type"]]]
    if others := (options or {}).keys() - family.OPTIONS:
        allowed = ", ".join(family.OPTIONS) or "nothing"
        raise OnefitError(f"For this model mm_processor_kwargs may set {allowed}, but not {min(others)}.")
    if (settings := settings or read_settings(folder)) is None:
        raise OnefitError(f"Images need preprocessor_config.json, which {folder} lacks.")
    if settings.get("do_resize") is False:
        raise OnefitError("An image processor with do_resize=False is not supported.")
    if tokenizer is not None and not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json_object(path).get("chat_template")
    given = {name: value for name, value in {**settings, **(options or {})}.items() if value is not None}
    with blame(f"The image processor's settings {json.dumps(options or {}, default=str)} or file", Exception):
        processor = family(config, given, tokenizer)
        processor.vision_options()
    return processor
