"""A run's settings, as its report and its checkpoints record them."""

import json
from typing import Any

from onefit.config.training import TrainingConfig
from onefit.models.model import Model
from onefit.models.peft import PeftModel


def settings_as_json(config_class: type[TrainingConfig], args: TrainingConfig, model: Model) -> str:
    settings = {"model": model.name_or_path, **_known(config_class, args)}
    return json.dumps(settings, indent=2, default=str, skipkeys=True) + "\n"


def settings_by_heading(
    config_class: type[TrainingConfig], args: TrainingConfig, model: Model
) -> dict[str, dict[str, Any]]:
    values, defaults = _known(config_class, args), config_class().to_dict()
    changed = {name: values[name] for name in defaults if values[name] != defaults[name]}
    return {
        "Of this run": {"model": model.name_or_path, **changed},
        "Of the adapter": model.adapter_settings() if isinstance(model, PeftModel) else {},
        "At their defaults": {name: value for name, value in defaults.items() if name not in changed},
    }


def _known(config_class: type[TrainingConfig], args: TrainingConfig) -> dict[str, Any]:
    """`to_dict` hides access tokens, and a script's own fields may hold other secrets."""
    return {name: value for name, value in args.to_dict().items() if name in config_class.types()}
