"""A merged model in a form that other programs run: a GGUF file, or a folder of NF4 or FP8 safetensors."""

import importlib.util
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from onefit import _core
from onefit.config.quantization import NF4, BitsAndBytesConfig, Fp8Config, Quantization
from onefit.errors import OnefitError, blame
from onefit.export.staging import publish, staging_folder
from onefit.files import StrPath
from onefit.models.model import Model
from onefit.models.saves import note_own_tokenizer
from onefit.models.tokenizer import Tokenizer

_UNQUANTIZED = ["lm_head", "router.proj", "shared_expert_gate"]  # Other engines take a mixture's gates in 16 bits.

_FOLDERS: dict[str, Quantization] = {
    "nf4": BitsAndBytesConfig.adopt(NF4, llm_int8_skip_modules=_UNQUANTIZED),
    "fp8": Fp8Config(modules_to_not_convert=_UNQUANTIZED),
}

# The first of each is the default.
_QUANTIZATIONS = {"gguf": ("bf16", "f16", "f32", "q8_0", "q4_0"), "safetensors": tuple(_FOLDERS)}

SaveMerged = Callable[[Path], None]


def export(
    model: Model,
    tokenizer: "Tokenizer | None",
    save_merged: SaveMerged,
    path: StrPath,
    format: str,
    quantization: str | None,
) -> None:
    """`save_merged` writes the whole model into a folder, with no quantised weights."""
    if format not in _QUANTIZATIONS:
        raise OnefitError(f"format={format!r} is not built. The formats are: {', '.join(_QUANTIZATIONS)}.")
    known = _QUANTIZATIONS[format]
    if quantization is not None and quantization not in known:
        raise OnefitError(f"quantization={quantization!r} is not built for {format}, which has: {', '.join(known)}.")
    if not os.fspath(path):
        raise OnefitError("The path to export to is empty.")
    target = Path(path).expanduser().resolve()
    with blame(f"Cannot export to {path}", OSError):
        if format == "gguf":
            _export_gguf(model, tokenizer, save_merged, target, quantization or known[0])
        else:
            _export_folder(model, save_merged, target, quantization or known[0])


def _export_gguf(
    model: Model, tokenizer: "Tokenizer | None", save_merged: SaveMerged, target: Path, quantization: str
) -> None:
    if target.suffix != ".gguf" or target.is_dir():
        raise OnefitError("name a file that ends in .gguf.")
    if tokenizer is None:
        raise OnefitError("a GGUF file holds its tokenizer, and this model has none.")
    if importlib.util.find_spec("gguf") is None:
        raise OnefitError("GGUF needs the gguf package: pip install 'onefit[gguf]'.")
    from onefit.export.gguf_file import GgufFile

    file = GgufFile(model.folder, tokenizer, quantization)  # It refuses what it can before the merge, which is slow.
    with staging_folder(target) as staging:
        save_merged(staging / "merged")
        file.write(staging / "merged", staging / "part")
        publish(staging / "part", target)


def _export_folder(model: Model, save_merged: SaveMerged, target: Path, quantization: str) -> None:
    if target == model.folder.resolve():
        raise OnefitError("the model was read from there, and must stay as it is. Choose another folder.")
    if quantization == "fp8" and model.config.model_type == "gpt2":
        raise OnefitError("other programs read no FP8 in GPT-2's Conv1D modules. Choose nf4 or GGUF.")
    source = _core.ModelOptions()
    source.folder, source.quantization = model.folder, _FOLDERS[quantization].to_core()
    _core.check_save_quantized(source)  # Before the merge, which is slow.
    with staging_folder(target) as staging:
        save_merged(merged := staging / "merged")

        def add_other_files(draft: StrPath) -> None:
            written = shutil.ignore_patterns(".*", *os.listdir(draft))
            shutil.copytree(merged, draft, ignore=written, dirs_exist_ok=True)
            note_own_tokenizer(Path(draft))

        source.folder = merged
        _core.save_quantized(source, target, add_other_files)
