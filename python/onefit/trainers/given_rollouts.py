"""TRL's `rollout_func`: a script makes the rollouts, and the trainer scores them and learns from them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onefit import _core
from onefit.config.values import plain
from onefit.errors import OnefitError, blame
from onefit.models.tokenizer import token_ids

RolloutFunc = Callable[[list[Any], Any], Mapping[str, Any]]

_OWN_FIELDS = ("prompt_ids", "completion_ids", "env_mask", "logprobs")


class GivenRollouts:
    def __init__(self, function: RolloutFunc) -> None:
        if not callable(function):
            raise OnefitError(f"rollout_func must be a function, not a {type(function).__name__}.")
        self._function = function
        self.columns: dict[str, list[Any]] = {}  # The latest result's other fields, for the reward functions.

    def make(self, prompts: Sequence[Any], trainer: object) -> list[_core.GivenRollout]:
        """One for each prompt. A prompt is there once for each of its generations."""
        result = self._function([copy.deepcopy(prompt) for prompt in prompts], trainer)
        with blame("The result of rollout_func", TypeError):
            if not isinstance(result, Mapping) or not {"prompt_ids", "completion_ids"} <= result.keys():
                raise OnefitError("it must be a dict with prompt_ids and completion_ids.")
            columns = {name: plain(values) for name, values in result.items() if values is not None}
            self.columns = {
                name: values if isinstance(values, list) else [values] * len(prompts)
                for name, values in columns.items()
                if name not in _OWN_FIELDS
            }
            parts: dict[str, Any] = {"env_mask": [[]] * len(prompts)} | columns | self.columns
            for name in parts.keys() - {"logprobs"}:
                if len(parts[name]) != len(prompts):
                    raise OnefitError(
                        f"{name} has {len(parts[name])} items, and needs one for each of {len(prompts)} prompts."
                    )
            rows = zip(parts["prompt_ids"], parts["completion_ids"], parts["env_mask"], strict=True)
            return [
                _core.GivenRollout(
                    token_ids("prompt_ids", ids), token_ids("completion_ids", more), list(map(bool, mask))
                )
                for ids, more, mask in rows
            ]
