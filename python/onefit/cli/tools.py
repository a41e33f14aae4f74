"""`onefit merge` and `onefit devices`."""

from dataclasses import dataclass

from onefit import _core
from onefit.cli.inputs import ModelFlags
from onefit.config.options import Options
from onefit.console import log
from onefit.errors import OnefitError
from onefit.models.model import Model
from onefit.models.peft import PeftModel


@dataclass(init=False)
class MergingFlags(Options):
    """Of each command that folds an adapter into its base."""

    device: str = "cpu"
    dtype: str = "auto"
    original_base: bool = False  # Merge into the 16-bit weights, not those that QLoRA trained on.

    def open(self, flags: ModelFlags) -> Model:
        return flags.open(dtype=self.dtype, device_map=self.device)

    def merged(self, model: PeftModel) -> Model:
        return model.as_trained().merge_and_unload(original_base=self.original_base)


@dataclass(init=False)
class MergeFlags(MergingFlags):
    output_dir: str | None = None


def merge(flags: ModelFlags, options: MergeFlags) -> None:
    if options.output_dir is None:
        raise OnefitError("Name the folder to write with --output_dir.")
    model = options.open(flags)
    if not isinstance(model, PeftModel):
        raise OnefitError(f"{flags.model_name_or_path} is not an adapter. Name the one to merge with --adapter.")
    options.merged(model).save_pretrained(options.output_dir)
    log.info("Saved to %s.", options.output_dir)


def devices() -> None:
    size = _core.format_bytes
    for device in _core.list_devices():
        print(f"{device.name:<8}{device.description}: {size(device.free)} free of {size(device.total)}")
        for process in device.others:
            print(f"{'':<8}pid {process.pid} ({process.name}) holds {size(process.bytes)}")
    print(f"\nCards that `onefit plan --target` knows: {', '.join(_core.list_targets())}")
