"""Finds the folder of a model, on disk or on the Hugging Face hub."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onefit.errors import OnefitError, blame

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors"]
_TORCH_FILES = ["pytorch_model*.bin", "adapter_model.bin"]


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the hub and how to download it."""

    name: str
    download_options: dict[str, Any] = field(default_factory=dict, repr=False)  # May hold a token.

    @functools.cached_property
    def folder(self) -> Path:
        """With the config and the tokenizer, but perhaps no weights yet."""
        self._fetch([_NAMED_TEMPLATES], ignored=None)
        return self._fetch(_SMALL_FILES)

    def with_weights(self) -> Path:
        folder = self._fetch(_SMALL_FILES + _WEIGHT_FILES)
        return folder if any(folder.glob("*.safetensors")) else self._fetch(_SMALL_FILES + _TORCH_FILES)

    def _fetch(self, patterns: list[str], ignored: str | None = "*/*") -> Path:
        path = Path(self.name).expanduser()
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            raise OnefitError(f"{self.name} is a file. Name the folder that holds config.json and the weights.")

        from httpx import HTTPError
        from huggingface_hub import constants, snapshot_download

        options = dict(self.download_options)
        if constants.HF_HUB_OFFLINE:
            options["local_files_only"] = True
        with blame(f"{self.name} is not a folder, and the hub did not give it", OSError, ValueError, HTTPError):
            try:
                return Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns=ignored, **options))
            except FileNotFoundError as error:
                # With no network, a cache that transformers filled lacks files that match but are not needed.
                if (folder := getattr(error, "snapshot_path", None)) is None:
                    raise
                return Path(folder)


def read_json_object(path: Path) -> dict[str, Any]:
    with blame(f"Cannot read {path}", OSError, ValueError, RecursionError):
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict):
            raise OnefitError("it must hold a JSON object.")
    return content
