"""The options that every trainer takes: transformers' TrainingArguments, with TRL's defaults."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from onefit import _core
from onefit.config.engine import EngineConfig
from onefit.config.options import unsupported
from onefit.errors import OnefitError, blame
from onefit.files import StrPath

TrackerName = Literal["tensorboard", "wandb", "trackio", "mlflow", "all", "none"]
Strategy = Literal["no", "steps", "epoch"]
PlainAdamW = Literal["adamw_torch_fused", "adamw_torch", "adamw_hf", "paged_adamw_32bit"]
CompactAdamW = Literal["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"]

_SECRET = re.compile(r"(token|keys?|secrets?|passwords?|credentials|authorization)$", re.IGNORECASE)
# accelerate's settings that only say how batches reach a device, and when gradients are sent.
_PLUMBING = ("dispatch_batches", "even_batches", "non_blocking", "use_configured_state", "use_seedable_sampler")


def _without_secrets(value: Any, name: str = "") -> Any:
    if _SECRET.search(name) and name not in ("eos_token", "pad_token") and not isinstance(value, bool | None):
        return f"<{name.upper()}>"
    if isinstance(value, dict):
        return {key: _without_secrets(each, str(key)) for key, each in value.items()}
    return type(value)(map(_without_secrets, value)) if type(value) in (list, tuple) else value


@dataclass(init=False)
class TrainingConfig(EngineConfig):
    output_dir: str | None = None
    model_init_kwargs: dict[str, Any] | None = field(default=None, repr=False)  # It may hold a token.
    resume_from_checkpoint: bool | str | None = None
    use_cpu: bool = False
    bf16: bool | None = None  # False computes in fp32, unless a dtype is named.
    fp16: bool | None = False  # A GPU computes in fp16, unless a dtype is named.
    accelerator_config: Any = None  # accelerate's settings: an object, a dict, JSON or a JSON file.
    average_tokens_across_devices: bool = True

    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1
    train_sampling_strategy: Literal["random", "sequential"] = "random"
    dataloader_drop_last: bool = False
    seed: int = 42
    data_seed: int | None = None

    optim: Literal[PlainAdamW, CompactAdamW] = "adamw_torch_fused"
    learning_rate: float = 2e-5
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, float] | None = None
    warmup_steps: float = 0  # This and the other `_steps` are a share of the run when below one.
    warmup_ratio: float | None = None
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float | None = 1.0

    logging_strategy: Strategy = "steps"
    logging_steps: float = 10
    logging_first_step: bool = False
    log_level: Literal["passive", "debug", "info", "warning", "error", "critical"] = "passive"
    disable_tqdm: bool | None = None
    report_to: TrackerName | list[TrackerName] | None = "none"
    run_name: str | None = None
    project: str = "huggingface"
    logging_dir: str | None = None  # TensorBoard's. Default: a folder in output_dir/runs.
    trackio_space_id: str | None = None
    eval_strategy: Strategy = "no"
    eval_steps: float | None = None
    eval_on_start: bool = False
    eval_delay: float | None = 0
    save_strategy: Strategy = "steps"
    save_steps: float = 500
    save_total_limit: int | None = None
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None

    push_to_hub: bool | None = False
    hub_model_id: str | None = None  # Default: the name of `output_dir`.
    hub_strategy: Literal["end", "every_save"] | None = "every_save"
    hub_private_repo: bool | None = None
    hub_revision: str | None = None
    freeze_vision_tower: bool = False  # With images: neither its weights nor LoRA on them are trained.
    freeze_multi_modal_projector: bool = False
    hub_token: str | None = field(default=None, repr=False)

    RENAMED: ClassVar[Mapping[str, str]] = {"evaluation_strategy": "eval_strategy", "no_cuda": "use_cpu"}
    UNNEEDED = frozenset(
        # Precision follows `dtype`; the planner chooses kernels, recomputation and batches.
        {"tf32", "bf16_full_eval", "fp16_full_eval", "use_liger_kernel", "liger_kernel_config"}
        | {"activation_checkpointing", "activation_checkpointing_kwargs"}
        | {"gradient_checkpointing", "gradient_checkpointing_kwargs", "auto_find_batch_size", "use_cache"}
        | {"torch_compile", "torch_compile_backend", "torch_compile_mode", "torch_empty_cache_steps"}
        | {"per_device_eval_batch_size", "eval_accumulation_steps", "eval_do_concat_batches", "batch_eval_metrics"}
        | {"prediction_loss_only", "pad_to_multiple_of", "skip_memory_metrics", "include_num_input_tokens_seen"}
        # There is no data loader, and the script runs in one process.
        | {"dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_in_order"}
        | {"dataloader_prefetch_factor", "dataloader_multiprocessing_context", "local_rank"}
        | {"ddp_backend", "ddp_broadcast_buffers", "ddp_bucket_cap_mb", "ddp_find_unused_parameters"}
        | {"ddp_static_graph", "eval_use_gather_object", "log_level_replica"}
        | {"log_on_each_node", "save_on_each_node"}
        # Rows are never padded, SIGTERM always saves, and an upload ends before the run goes on.
        | {"length_column_name", "enable_jit_checkpoint", "hub_always_push"}
        # transformers' own loop does not read these either.
        | {"do_train", "do_eval", "do_predict"}
    )
    REFUSED: ClassVar[Mapping[str, object]] = {
        "debug": "",
        "label_names": "labels",
        "label_smoothing_factor": 0,
        "neftune_noise_alpha": None,  # SFT has it.
        "logging_nan_inf_filter": True,
        **dict.fromkeys(("full_determinism", "ignore_data_skip", "restore_callback_states_from_checkpoint"), False),
        **dict.fromkeys(("deepspeed", "fsdp", "fsdp_config", "parallelism_config", "router_aux_loss_coef")),
        **dict.fromkeys(("include_for_metrics", "optim_args")),
        **dict.fromkeys(("optim_target_modules", "trackio_bucket_id", "trackio_static_space_id")),
    }

    def __init__(self, output_dir: StrPath | None = None, **options: Any) -> None:
        super().__init__(output_dir=output_dir or "trainer_output", **options)

    def __post_init__(self) -> None:
        """A script's `@dataclass` subclass may call it."""

    def settle(self) -> None:
        """Fills in the defaults that depend on other options, since callbacks read them, and allows no more change."""
        if self.use_cpu:
            if not (self.named_device() or "cpu").startswith("cpu"):
                raise OnefitError(f"use_cpu=True and device={self.device!r} disagree. Give only the device.")
            self.device = self.named_device() or "cpu"
        if self.load_best_model_at_end and self.metric_for_best_model is None:
            self.metric_for_best_model = "loss"
        if self.metric_for_best_model is not None and self.greater_is_better is None:
            self.greater_is_better = not self.metric_for_best_model.endswith("loss")
        if self.bf16 and self.fp16:
            raise OnefitError("bf16=True and fp16=True disagree. Give one of them.")
        self._splits_batches()
        self.freeze()

    def mixed_precision(self) -> Literal["bf16", "fp16", "no"] | None:
        if self.fp16:
            return "fp16"
        return None if self.bf16 is None else "bf16" if self.bf16 else "no"

    def check_replicas(self, replicas: int) -> None:
        if replicas == 1:
            return
        if self._splits_batches():
            raise OnefitError(
                f"accelerator_config: split_batches=True is not supported with {replicas} replicas. "
                f"Leave it out, and divide per_device_train_batch_size by {replicas}."
            )
        if not self.average_tokens_across_devices:
            remedy = "Leave it out: the loss of several replicas is that of one device with the global batch."
            raise unsupported("average_tokens_across_devices", False, remedy)

    def _splits_batches(self) -> bool:
        """Refuses whatever else in `accelerator_config` would change the result."""
        settings: Any = self.accelerator_config or {}
        with blame("accelerator_config", OSError, ValueError, TypeError):
            if isinstance(settings, str):
                settings = json.loads(settings if settings.startswith("{") else Path(settings).read_bytes())
            settings = dict(vars(settings) if is_dataclass(settings) else settings)
            accumulation = dict(settings.pop("gradient_accumulation_kwargs", None) or {})
            for name in accumulation.keys() - {"sync_each_batch"}:
                raise unsupported(name, accumulation[name], "Set only gradient_accumulation_steps.")
            for name in settings.keys() - {"split_batches", *_PLUMBING}:
                raise unsupported(name, settings[name])
        return bool(settings.get("split_batches"))

    def to_dict(self) -> dict[str, Any]:
        """With no access token or key, since trackers publish it. A script's subclass may have its own."""
        return dict(_without_secrets(super().to_dict()))

    @property
    def output_folder(self) -> Path:
        return Path(os.path.expanduser(self.output_dir or "trainer_output"))

    def train_options(self, *, shuffle: bool = True) -> _core.TrainOptions:
        ratio = self.warmup_ratio or 0
        if not 0 <= ratio <= 1:
            raise OnefitError(f"warmup_ratio must be between 0 and 1, not {ratio}.")
        return self.fill(
            _core.TrainOptions(),
            output_dir=self.output_folder,
            shuffle=shuffle and self.train_sampling_strategy == "random",
            lr_scheduler_kwargs=self.lr_scheduler_kwargs or {},
            warmup_steps=self.warmup_steps or min(ratio, math.nextafter(1, 0)),
            eval_delay=self.eval_delay or 0,
            router_aux_loss_coef=getattr(self, "router_aux_loss_coef", 0.0),
            adam_8bit=self.optim.endswith("8bit"),
            max_grad_norm=self.max_grad_norm or 0,
        )
