"""`onefit export`."""

from dataclasses import dataclass
from typing import Literal

from onefit.cli.inputs import ModelFlags
from onefit.cli.tools import MergingFlags
from onefit.console import log
from onefit.errors import OnefitError
from onefit.export import export
from onefit.models.peft import PeftModel


@dataclass(init=False)
class ExportFlags(MergingFlags):
    output: str | None = None
    format: Literal["gguf", "safetensors"] = "gguf"
    quantization: str | None = None


def run(flags: ModelFlags, options: ExportFlags) -> None:
    if options.output is None:
        raise OnefitError("Name the file or folder to write with --output.")
    model = options.open(flags)
    if isinstance(model, PeftModel):
        model = options.merged(model)
    elif options.original_base:
        raise OnefitError("--original_base is for merging an adapter, and this model has none. Leave it out.")
    elif flags.load_in_4bit:
        raise OnefitError("--load_in_4bit is for an adapter's base, and this model has none. Leave it out.")
    else:
        model = model.dequantize()
    export(model, model.find_tokenizer(), model.save_pretrained, options.output, options.format, options.quantization)
    log.info("Exported to %s.", options.output)
