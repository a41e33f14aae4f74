"""What every trainer shares: opening the model, running the engine's loop, and calling back from it."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from onefit import _core
from onefit.config.options import refuse, report_unneeded
from onefit.config.server import ServerConfig
from onefit.config.training import TrainingConfig
from onefit.config.values import plain
from onefit.console import log, progress_bar
from onefit.data.preview import Preview
from onefit.data.records import Data, EvalData, is_stream
from onefit.errors import OnefitError, blame
from onefit.export import export
from onefit.files import StrPath, replace_text
from onefit.images.processors import split_processor
from onefit.llm import LLM
from onefit.missing import missing_attribute
from onefit.models.auto import as_model, get_peft_model
from onefit.models.engine import Engine
from onefit.models.hub import read_json_object
from onefit.models.model import ModelLike
from onefit.models.peft import PeftModel
from onefit.models.tokenizer import Tokenizer, check_tokenizer
from onefit.plan import MemoryReport, Plan
from onefit.trainers import members
from onefit.trainers.accelerator import Accelerator
from onefit.trainers.callbacks import CallbackHandler, TrainerControl, TrainerState
from onefit.trainers.metrics import Metrics, MetricsLogger, format_metrics, numbers_of
from onefit.trainers.publisher import Publisher, make_card
from onefit.trainers.report import ThroughputCallback, write_report
from onefit.trainers.report.settings import settings_as_json, settings_by_heading
from onefit.trainers.signals import unwinding_on_sigterm
from onefit.trainers.vision import TrainerVision

if TYPE_CHECKING:
    from onefit.server.server import Server

Config = TypeVar("Config", bound=TrainingConfig)
Item = TypeVar("Item")

_REFUSED_ARGUMENTS = (
    *("optimizers", "optimizer_cls_and_kwargs", "compute_loss_func", "compute_metrics"),
    *("preprocess_logits_for_metrics", "rollout_func", "environment_factory"),
)
_EVENT_ARGUMENTS = {_core.Event.log: "logs", _core.Event.evaluate: "metrics"}


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: Metrics


class Trainer(Generic[Config]):
    """The constructor checks the data and plans the run. Weights are read at first use."""

    accelerator = Accelerator()
    is_deepspeed_enabled = is_fsdp_enabled = False
    _open_model = staticmethod(as_model)

    def __init__(
        self,
        config_class: type[Config],
        model: ModelLike,
        args: object,
        datasets: tuple[Data | None, EvalData | None],
        processing_class: "Tokenizer | None",
        callbacks: Iterable[object] | None,
        peft_config: object,
        options: dict[str, Any],
    ) -> None:
        """`options` are the remaining keywords. Older scripts put `tokenizer` and fields of the config there."""
        members.refuse_overrides(type(self))
        self._datasets = datasets
        if isinstance(datasets[1], Mapping) and not datasets[1]:
            raise OnefitError("eval_dataset is an empty dict.")
        self._named_sets = (
            {str(name): data for name, data in datasets[1].items()} if isinstance(datasets[1], Mapping) else {}
        )
        if options.get("optimizers") == (None, None):
            del options["optimizers"]
        refuse(**{name: options.pop(name, None) for name in _REFUSED_ARGUMENTS})
        tokenizer, quantization = options.pop("tokenizer", None), options.pop("quantization_config", None)
        processing_class, image_settings = split_processor(tokenizer if processing_class is None else processing_class)
        processing_class = check_tokenizer("processing_class", processing_class)
        self._config_class = config_class
        self.args = config_class.adopt(args, **options)
        self.args.settle()
        if is_stream(datasets[0]) and self.args.max_steps <= 0:
            raise OnefitError("train_dataset is a stream, which has no length. Set max_steps, or make a list of it.")
        if self.args.log_level != "passive":
            log.setLevel(self.args.log_level.upper())
        report_unneeded(self.args.unneeded())

        self._speed = ThroughputCallback()
        self._callbacks = CallbackHandler(self._speed, callbacks or ())
        self._logger = MetricsLogger(self.args)
        self._publisher = Publisher(self.args.hub_model_id)
        self._checkpoint_files: list[str] = []  # Those of the last one that may be uploaded.
        self._eval_prefix = "eval"
        self.model = self._open_model(model, **self.args.model_init_kwargs or {}).with_quantization(quantization)
        if peft_config is not None:
            self.model = get_peft_model(self.model, peft_config)
        self.model.check_trainable()
        self.processing_class = self.model.find_tokenizer() if processing_class is None else processing_class
        self._vision = TrainerVision(self.model, self.args, self.processing_class, image_settings)

    def _core_options(self) -> tuple[_core.ModelOptions, _core.EngineOptions]:
        model, engine = self.model.core_options(self.args, self.processing_class)
        model.vision = self._vision.core_options()
        return model, engine

    def _adopt(self, core: _core.Trainer) -> None:
        """The last step of a subclass's constructor."""
        self._core = core
        self._engine = Engine(core.engine(), self.processing_class)
        self._engine.images = self._vision.request_images()
        self._engine.trained = self.model.trained_core() is not None
        self.model.engine = self._engine
        self.llm = LLM.on_engine(self._engine, self.model)
        self.state = TrainerState(core.state())
        # Made now, so that an odd value cannot cost a checkpoint.
        self._saved_settings = settings_as_json(self._config_class, self.args, self.model)
        self._call("on_init_end", TrainerControl())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise missing_attribute(self, name, members.ADVICE, members.OTHERWISE)

        def __setattr__(self, name: str, value: object) -> None:
            if name in ("train_dataset", "eval_dataset"):
                raise OnefitError(f"{name} cannot change once the run is planned. Make another trainer.")
            if name in members.LOOP_MEMBERS:
                raise OnefitError(f"To set {name} would have no effect. {members.LOOP_MEMBERS[name]}")
            if name == "compute_metrics" and not hasattr(type(self), name):
                refuse(compute_metrics=value)
            super().__setattr__(name, value)

    @property
    def train_dataset(self) -> Data | None:
        """As it was given. Only the engine has the tokens."""
        return self._datasets[0]

    @property
    def eval_dataset(self) -> EvalData | None:
        return self._datasets[1]

    @property
    def hub_model_id(self) -> str | None:
        """With its owner, once the repository has been reached."""
        return self._publisher.repo_id

    def is_world_process_zero(self) -> bool:
        return True

    is_local_process_zero = is_world_process_zero

    @property
    def tokenizer(self) -> "Tokenizer | None":
        return self.processing_class

    @property
    def plan(self) -> Plan:
        return self.llm.plan

    @property
    def log_folder(self) -> Path:
        """`output_dir`, or a hidden folder in it while an earlier run's checkpoints and logs are still there."""
        return self._core.log_folder()

    def preview(self) -> Preview:
        """The first example as it is trained on, and how many rows were cut and dropped."""
        return Preview.from_core(self._core.preview(), self.processing_class, self._vision.rows)

    def memory(self) -> MemoryReport:
        """What each device in use really holds, in bytes."""
        return self.llm.memory()

    def close(self) -> None:
        """Gives all memory back, that of `llm` included."""
        if self._engine.inherited:
            return
        self.llm.close()
        self._logger.close()

    def end(self) -> None:
        """Ends the trackers' runs that this trainer began. The model stays."""
        self._logger.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def serve(self, config: ServerConfig | None = None, **options: Any) -> "Server":
        """`llm.serve`. During `train`, requests get `time_slice` seconds after each step."""
        return self.llm.serve(config, **options)

    def add_callback(self, callback: object) -> None:
        self._callbacks.add(callback)

    def pop_callback(self, callback: object) -> object:
        """Takes an instance or a class."""
        return self._callbacks.pop(callback)

    def remove_callback(self, callback: object) -> None:
        self._callbacks.pop(callback)

    def evaluate(
        self, eval_dataset: EvalData | None = None, ignore_keys: object = None, metric_key_prefix: str = "eval"
    ) -> Metrics:
        """The trainer's metrics, over the constructor's `eval_dataset` unless another is given.

        Each set of a dict is evaluated by itself, and its metrics have its name: `eval_NAME_loss`. The name of one
        of the constructor's sets stands for it.
        """
        report_unneeded(["ignore_keys"] * bool(ignore_keys))
        if isinstance(eval_dataset, str):
            eval_dataset = self._named_sets.get(eval_dataset, eval_dataset)
        if eval_dataset is None and self._named_sets:
            eval_dataset = self._named_sets
        if not isinstance(eval_dataset, Mapping):
            return self._evaluate_set(eval_dataset, metric_key_prefix)
        if not eval_dataset:
            raise OnefitError("eval_dataset is an empty dict.")
        metrics: Metrics = {}
        for name, data in eval_dataset.items():
            with blame(f"The set {name!r}"):
                metrics |= self._evaluate_set(data, f"{metric_key_prefix}_{name}")
        return metrics

    def _evaluate_set(self, data: Data | None, prefix: str) -> Metrics:
        raise NotImplementedError

    def _planned_eval(self, encode: Callable[[Data], Iterable[Item]]) -> list[Item]:
        """The constructor's evaluation data for the engine, which plans for the sets of a dict as one."""
        if not isinstance(self.eval_dataset, Mapping):
            return [] if self.eval_dataset is None else list(encode(self.eval_dataset))
        items: list[Item] = []
        for name, data in self._named_sets.items():
            with blame(f"The set {name!r}"):
                items += encode(data)
        return items

    def _train_options(self, *, shuffle: bool = True) -> _core.TrainOptions:
        streams = is_stream(self.train_dataset)
        options = self.args.train_options(shuffle=shuffle and not streams)
        options.streaming = streams
        options.eval_set_names = list(self._named_sets)
        return options

    def train(self, resume_from_checkpoint: StrPath | bool | None = None) -> TrainOutput:
        """Resumes from a checkpoint folder or, given True, from the last one in `output_dir`."""
        if not self._engine.trained and self.model.trained_core() is not None:
            raise OnefitError(
                f"Another trainer has trained {self.model!r} since this one was made. "
                "To go on from its weights, make this trainer again."
            )
        resume = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        if resume is True:
            resume = _core.last_checkpoint(self.args.output_folder)
            if resume is None:
                raise OnefitError(f"{self.args.output_dir} has no checkpoint. Leave out resume_from_checkpoint.")
        if not self._callbacks.users and not self._adds_metrics():
            self._core.check_best_metric()  # No code of the user's could add it.
        before = self.state.global_step

        def on_accepted() -> None:
            self._engine.log_notes()
            self._publisher.begin_training(self.args)
            self._engine.read_weights(show_progress=not self.args.disable_tqdm)

        try:
            with unwinding_on_sigterm(), self._engine.while_training(), ExitStack() as bars:
                # Drawn from the first event on, when the bar for loading is gone.
                bar = functools.cache(
                    lambda: bars.enter_context(progress_bar("training", enabled=not self.args.disable_tqdm))
                )
                metrics = self._core.train(
                    self._hooks(lambda done, total: bar()(done, total)), os.path.expanduser(resume or ""), on_accepted
                )
        except BaseException as error:
            if self.state.global_step != before:
                with suppress(OnefitError):
                    self._report(f"It was stopped: {error}" if isinstance(error, Exception) else "It was interrupted.")
            raise
        finally:
            self._engine.log_notes()  # Such as where the state was saved before an error.
        try:
            self._report(
                f"It ended after {metrics['train_runtime']:,.1f} s, with a mean loss of {metrics['train_loss']:.4g}."
            )
        except OnefitError as error:
            log.warning("%s", error)  # The script must still get to save the model.
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def save_model(self, output_dir: StrPath | None = None) -> None:
        """Writes the adapter as PEFT does or, with no adapter, the whole model. With `push_to_hub` it uploads that."""
        folder = self.args.output_folder if output_dir is None else output_dir
        files = self._engine.save(folder, merged=False)
        self._publisher.push_model(self.args, Path(os.path.expanduser(folder)), files)

    def save_merged(self, output_dir: StrPath, *, original_base: bool = False) -> None:
        """Writes a whole model with the adapter folded in. The live weights do not change.

        With `original_base` a QLoRA adapter goes into the 16-bit weights of the base's files.
        """
        if not original_base:
            self._engine.save(output_dir, merged=True)
        elif isinstance(self.model, PeftModel):
            self.model.merge_and_unload(original_base=True).save_pretrained(output_dir)
        else:
            raise OnefitError("original_base is for merging an adapter, and this model has none. Leave it out.")

    def export(
        self, path: StrPath, format: str = "gguf", quantization: str | None = None, *, original_base: bool = False
    ) -> None:
        """Writes what `save_merged` would, as a GGUF file or a folder of NF4 or FP8 safetensors."""
        self.model.check_language_model()
        save_merged = functools.partial(self.save_merged, original_base=original_base)
        export(self.model, self._engine.tokenizer, save_merged, path, format, quantization)

    def save_state(self) -> None:
        self._write_json("trainer_state.json", self.state.to_dict())

    def save_metrics(self, split: str, metrics: Metrics, combined: bool = True) -> None:
        """With `combined`, all_results.json gains them too."""
        values = {name: plain(value) for name, value in metrics.items()}
        self._write_json(f"{split}_results.json", values)
        if combined:
            path = self.log_folder / "all_results.json"
            self._write_json(path.name, (read_json_object(path) if path.exists() else {}) | values)

    def log_metrics(self, split: str, metrics: Metrics) -> None:
        log.info("%s  %s", split, format_metrics(metrics))

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        **model_card: Any,
    ) -> str:
        """Saves the model to `output_dir`, and uploads it with a model card. Returns the commit's address."""
        card = make_card(type(self).__name__, self.args, self.model, self.state.global_step, **model_card)
        uploader, folder = self._publisher.open(self.args, token, revision), self.args.output_folder
        commit = uploader.push(folder, self._engine.save(folder, merged=False), commit_message or "End of training")
        uploader.push_card(card)
        return commit

    def create_model_card(self, model_name: str | None = None, **model_card: Any) -> None:
        """Writes the card that `push_to_hub` would send to README.md in `output_dir`."""
        card = make_card(type(self).__name__, self.args, self.model, self.state.global_step, model_name, **model_card)
        self._publisher.write_card(self.args, card)

    def _report(self, outcome: str) -> None:
        write_report(
            self.log_folder,
            title=self.args.run_name or f"{type(self).__name__} on {self.model.name_or_path}",
            outcome=outcome,
            state=self.state,
            speed=self._speed,
            settings=settings_by_heading(self._config_class, self.args, self.model),
            plan=self.plan,
            memory=self.memory(),
            preview=self.preview(),
            completions=self._completions(),
        )

    def _completions(self) -> list[dict[str, Any]]:
        """The latest that were sampled, with their scores."""
        return []

    def _write_json(self, name: str, content: Mapping[str, Any]) -> None:
        replace_text(self.log_folder / name, json.dumps(content, indent=2) + "\n")

    def _evaluate(self, data: Any, prefix: str) -> Metrics:
        usual, self._eval_prefix = self._eval_prefix, prefix
        try:
            return self._core.evaluate(self._hooks(), data, prefix)
        finally:
            self._eval_prefix = usual

    def _own_hooks(self) -> dict[str, Callable[..., Any] | None]:
        """The arguments of `_core.Hooks` that differ between trainers."""
        return {"reward": None}

    def _adds_metrics(self) -> bool:
        """Whether code of the user's, beside callbacks, may add to those of an evaluation."""
        return self._own_hooks()["reward"] is not None

    def _on_log(self, evaluating: bool) -> Metrics:
        """Metrics that only Python knows."""
        return {}

    def _hooks(self, show_progress: Callable[[int, int], None] | None = None) -> _core.Hooks:
        """Made for each call: hooks that the engine kept would be a reference cycle that Python cannot see."""

        def on_event(event: _core.Event, given: Mapping[str, float], core_control: _core.TrainerControl) -> Metrics:
            metrics = dict(given)
            if event == _core.Event.train_begin:
                self.model.begin_training(self._engine)
                self._logger.start_clock(self.state.global_step)
            evaluating = f"{self._eval_prefix}_num_tokens" in metrics
            if event == _core.Event.log:
                prefix = f"{self._eval_prefix}_" if evaluating else ""
                metrics |= {prefix + name: value for name, value in self._on_log(evaluating).items()}
            # The engine's own control is gone after this call, and a callback may keep what it is given.
            control = TrainerControl(**{name: getattr(core_control, name) for name in TrainerControl.__annotations__})
            extras = {_EVENT_ARGUMENTS[event]: metrics} if event in _EVENT_ARGUMENTS else {}
            control = self._call(f"on_{event.name}", control, **extras)
            for name in TrainerControl.__annotations__:
                setattr(core_control, name, bool(getattr(control, name)))

            numbers = numbers_of(metrics)
            # An evaluation is recorded when `on_evaluate` has added to it.
            if event == (_core.Event.evaluate if evaluating else _core.Event.log):
                self._logger.record(self.log_folder, self.state, numbers)
            if event == _core.Event.save:
                self._publisher.push_checkpoint(self.args, self.state.global_step, self._checkpoint_files)
            if event == _core.Event.step_end and self._engine.server is not None:
                self._engine.server.run_time_slice()
            if show_progress:
                show_progress(self.state.global_step, self.state.max_steps)
            self._engine.log_notes()
            return numbers

        def on_checkpoint(draft: StrPath) -> None:
            self._checkpoint_files = self._engine.complete_save(draft)
            replace_text(Path(draft) / "training_args.json", self._saved_settings)

        def evaluate_set(name: str) -> Metrics:
            return self.evaluate({name: self._named_sets[name]})

        return _core.Hooks(on_event, on_checkpoint, evaluate_set=evaluate_set, **self._own_hooks())

    def _call(self, event: str, control: TrainerControl, **extras: object) -> TrainerControl:
        extras |= {"model": self.model, "processing_class": self.processing_class}
        return self._callbacks.call(event, self.args, self.state, control, **extras)
