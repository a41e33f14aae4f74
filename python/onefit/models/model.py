"""Handles that stand where scripts have a transformers or PEFT model. A handle reads no weights."""

import copy
import functools
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from onefit import _core
from onefit.config.engine import EngineConfig
from onefit.config.loading import LoadOptions, SaveOptions
from onefit.config.options import report_unneeded, unsupported
from onefit.config.quantization import BitsAndBytesConfig, Quantization, named_quantization, read_quantization
from onefit.config.speculative import SpeculativeConfig
from onefit.config.values import plain
from onefit.console import log
from onefit.errors import OnefitError, blame
from onefit.files import StrPath
from onefit.missing import by_name, missing_attribute
from onefit.models import generation, saving, torch_files
from onefit.models.engine import Engine
from onefit.models.hub import Source, read_json_object
from onefit.models.remote_code import check_model_code, check_tokenizer_code
from onefit.models.tokenizer import Tokenizer, find_tokenizer
from onefit.ranks import count_replicas, place

ModelLike: TypeAlias = "StrPath | Model"

_DTYPE_SPELLINGS = {"float": "float32", "fp32": "float32", "bf16": "bfloat16", "half": "float16", "fp16": "float16"}
# The size of the engine that `generate` opens. Further sequences wait for their turn.
_LEAST_LENGTH, _MOST_SEQUENCES = 1024, 32
_NO_MODULE = "A model is a handle of weights that the engine holds, and not a PyTorch module."
_ADVICE = by_name(
    {
        "forward": f"{_NO_MODULE} Use generate, trainer.evaluate, or an LLM with prompt_logprobs.",
        "parameters named_parameters modules named_modules named_buffers state_dict get_input_embeddings "
        "get_output_embeddings lm_head model base_model": (
            f"{_NO_MODULE} num_parameters() counts them, and save_pretrained writes them for transformers to load."
        ),
        "requires_grad_": "Choose what is trained with target_modules and modules_to_save in a LoraConfig.",
        "dtype half float bfloat16": "Name the dtype in from_pretrained, or in the trainer's config.",
        "get_memory_footprint hf_device_map": "Use trainer.plan and trainer.memory(), or those of an LLM.",
        "add_adapter load_adapter set_adapter disable_adapter": (
            "A handle has one adapter, from get_peft_model or PeftModel.from_pretrained. An LLM takes many."
        ),
        "merge_and_unload": "This model has no adapter to merge. With peft_config, trainer.model has it.",
        "save_lora": "Use save_pretrained.",
        "save_pretrained_merged push_to_hub_merged": "Use merge_and_unload(), then save_pretrained or push_to_hub.",
        "save_pretrained_gguf push_to_hub_gguf": "Use trainer.export, or the command onefit export.",
        "fast_generate": "Use trainer.llm.generate.",
    }
)


class PretrainedConfig(SimpleNamespace):
    """The fields of config.json. The engine reads the file itself, so a change here would be lost."""

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("use_cache", "pad_token_id") and value != getattr(self, name, None):
            raise unsupported(f"config.{name}", value, "Change config.json in a copy of the model's folder.")
        super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))


class GenerationDefaults(SimpleNamespace):
    """The fields of generation_config.json. Saves and rollouts go by the file, so a change here would be lost."""

    bos_token_id = eos_token_id = pad_token_id = None

    def __setattr__(self, name: str, value: object) -> None:
        if name not in ("use_cache", "pad_token_id") and value != getattr(self, name, None):
            raise unsupported(f"generation_config.{name}", value, "Pass it to generate.")
        super().__setattr__(name, value)


class Model:
    """Says which weights to use. Once a trainer has it, it stands for the weights being trained."""

    device = "cpu"  # Where the inputs of `generate` belong, wherever the weights are.

    def __init__(self, source: Source, options: LoadOptions, *, is_classifier: bool = False) -> None:
        self.is_classifier = is_classifier  # Whether its head gives one value, as a reward model's does.
        self.name_or_path = source.name
        self.folder = source.folder
        fields = read_json_object(self.folder / "config.json")
        if options.trust_remote_code:
            check_model_code(source.name, fields, self._auto_class())
        text_fields = fields.get("text_config")
        self.config = PretrainedConfig(**(text_fields if isinstance(text_fields, dict) else {}) | fields)
        self._stored_vocab_size = getattr(self.config, "vocab_size", None)
        self.engine: Engine | None = None
        self._tokenizer: Tokenizer | None = None  # In place of that of its files.
        self._adapted = False  # Whether an adapter that was put on this handle has been trained.
        self.is_merged = False  # Whether a save folds the adapter in.
        self._on_demand = generation.OnDemandEngine()
        self._source = source
        self._options = options
        self._quantization = options.quantization()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name_or_path!r})"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            raise missing_attribute(self, name, _ADVICE, f"{_NO_MODULE} The manual's scripts.md lists what it has.")

    def to(self, device: object) -> Self:
        """Names the device for an engine whose own options name none."""
        before, self._options = self._options, LoadOptions.adopt(self._options, device_map=device)
        if self._options.device() != before.device():
            self._on_demand.close()
        return self

    def cuda(self, device: int = 0) -> Self:
        return self.to(device)

    def cpu(self) -> Self:
        return self.to("cpu")

    def with_quantization(self, config: object) -> Self:
        """Another handle, for the same files quantised in this way. With None it is this one."""
        if config is None:
            return self
        if self.trained_core() is not None:
            raise OnefitError("A trainer holds these weights as they are. Leave out quantization_config.")
        other = copy.copy(self)
        other.engine, other._quantization = None, read_quantization(config)
        report_unneeded(other._quantization.unneeded())
        return other

    def train(self, mode: bool = True) -> Self:
        """Changes nothing: dropout is on in training steps, and only there."""
        return self

    def eval(self) -> Self:
        return self.train(False)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: object = None) -> None:
        report_unneeded(["gradient_checkpointing_enable()"])

    def enable_input_require_grads(self) -> None:
        report_unneeded(["enable_input_require_grads()"])

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> None:
        """When the weights are read, each new row of the embedding and the head is the mean of the old ones."""
        report_unneeded(["mean_resizing=False"] * (not mean_resizing))
        present = getattr(self.config, "vocab_size", None)
        size = present if new_num_tokens is None else plain(new_num_tokens)
        multiple = 1 if pad_to_multiple_of is None else plain(pad_to_multiple_of)
        if not isinstance(size, int) or not 0 < size < 2**31:
            raise unsupported("new_num_tokens", new_num_tokens, "Give a count of tokens, such as len(tokenizer).")
        if not isinstance(multiple, int) or not 0 < multiple < 2**31:
            raise unsupported("pad_to_multiple_of", pad_to_multiple_of, "Give a whole number from 1 on.")
        size += -size % multiple
        if size == present:
            return
        if self.engine is not None:
            raise OnefitError("A trainer has planned this model at its present size. Resize it before you make one.")
        self._on_demand.close()
        vars(self.config)["vocab_size"] = size

    def is_resized(self) -> bool:
        return getattr(self.config, "vocab_size", None) != self._stored_vocab_size

    def train_new_tokens(self, tokens: list[int]) -> None:
        """With no adapter, they are trained anyway."""

    @functools.cached_property
    def generation_config(self) -> GenerationDefaults:
        path = self.folder / "generation_config.json"
        if path.exists():
            return GenerationDefaults(**read_json_object(path))
        tokens = ("bos_token_id", "eos_token_id", "pad_token_id")
        return GenerationDefaults(**{name: getattr(self.config, name, None) for name in tokens})

    def generate(
        self,
        inputs: Any = None,
        generation_config: object = None,
        *,
        input_ids: Any = None,
        attention_mask: Any = None,
        streamer: generation.Streamer | None = None,
        **options: Any,
    ) -> Any:
        """As in transformers: the prompts with their completions, in a tensor if they came in one, else an array."""
        try:
            self.check_language_model()
            self.check_current()
            saved = vars(self.generation_config)
            settings = generation.read_options(saved, generation_config, options)
            ends = saved.get("eos_token_id")
            ends = [ends] if isinstance(ends, int) else ends or []
            ids = inputs if input_ids is None else input_ids
            return generation.generate(self._generating_engine, ids, attention_mask, settings, streamer, ends)
        finally:
            if streamer is not None:
                streamer.end()  # Also after an error, or a thread that reads it would wait for ever.

    def _generating_engine(self, length: int, sequences: int) -> Engine:
        """A trainer's, or else one that is planned for this call, with room to spare for the next."""
        if self.engine is not None:
            return self.engine
        roomy = max(_LEAST_LENGTH, 1 << (length - 1).bit_length())
        # An engine beyond LongRoPE's original length uses the long factors for every sequence.
        original = getattr(self.config, "original_max_position_embeddings", None) or 0
        limit = original if length <= original else getattr(self.config, "max_position_embeddings", None) or roomy
        if length <= original:
            self._on_demand.forget_if_longer(original)
        return self._on_demand.get(self, min(roomy, limit), min(sequences, _MOST_SEQUENCES), self._open_engine)

    def _open_engine(self, length: int, sequences: int) -> Engine:
        tokenizer = self.find_tokenizer()
        config = EngineConfig(max_model_len=length, max_num_seqs=sequences)
        engine = Engine(_core.Engine(*self.core_options(config, tokenizer)), tokenizer)
        engine.load(show_progress=True)
        return engine

    def num_parameters(self, only_trainable: bool = False) -> int:
        counts = _core.count_parameters(self._describe(dummy=not self.has_weights()))
        return counts.trained if only_trainable else counts.total

    def print_trainable_parameters(self) -> None:
        trained, total = self.get_nb_trainable_parameters()
        print(f"trainable params: {trained:,} || all params: {total:,} || trainable%: {100 * trained / total:.4f}")

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        return self.num_parameters(only_trainable=True), self.num_parameters()

    def dequantize(self) -> Self:
        """A handle whose `save_pretrained` writes a whole model with no quantised weights."""
        whole = copy.copy(self)
        whole.is_merged = True
        return whole

    def save_pretrained(self, save_directory: StrPath, **options: Any) -> None:
        """Writes the adapter or, if there is none, the whole model, with the tokenizer.

        A tokenizer that the script has saved into the folder stays.
        """
        saving.save(self, save_directory, SaveOptions(**options))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        commit_message: str | None = None,
        private: bool | None = None,
        token: str | None = None,
        revision: str | None = None,
        tags: list[str] | None = None,
        **options: Any,
    ) -> str | None:
        """Uploads what `save_pretrained` writes, with a model card. Returns the commit's address."""
        return saving.push(
            self,
            repo_id,
            SaveOptions(**options),
            message=commit_message or "Upload model",
            private=private,
            token=token,
            revision=revision,
            tags=tags or (),
        )

    def has_own_tokenizer(self) -> bool:
        """One that a trainer, a cloned template or an adapter's folder has given it."""
        adapters = self._folders()[:-1]
        return self.engine is not None or self._tokenizer is not None or find_tokenizer(*adapters) is not None

    def open_for_saving(self, tokenizer: "Tokenizer | None") -> _core.Engine:
        """The smallest engine. It is not placed, so it takes none of a launcher's ranks."""
        self._on_demand.close()
        config = EngineConfig(device=self._options.device() or "cpu", max_model_len=2, max_num_seqs=1)
        model, options = self._model_options(config, tokenizer), config.engine_options(None)
        if self.adapts_vision_tower():
            model.vision = _core.VisionOptions()
            with suppress(OnefitError):  # Without the tower, a line names the tensors that the save leaves out.
                return _core.Engine(model, options)
            model.vision = None
        return _core.Engine(model, options)

    def adapts_vision_tower(self) -> bool:
        """Whether it has a saved adapter with tensors for a tower that the engine builds."""
        return False

    def find_tokenizer(self) -> "Tokenizer | None":
        return find_tokenizer(*self._folders()) if self._tokenizer is None else self._tokenizer

    def set_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Its end token then ends generation, and saves have it."""
        self._on_demand.close()
        self._tokenizer = tokenizer

    def _folders(self) -> list[Path]:
        """Those that it is read from, a saved adapter's first. A new adapter changes nothing yet."""
        return [self.folder.resolve()]

    def check_language_model(self) -> None:
        if self.is_classifier:
            raise OnefitError(
                f"{self.name_or_path} was opened for sequence classification, so it can only score completions. "
                "Pass it to RewardTrainer or in reward_funcs, or open a language model with AutoModelForCausalLM."
            )

    def _auto_class(self) -> str:
        return "AutoModelForSequenceClassification" if self.is_classifier else "AutoModelForCausalLM"

    def check_trainable(self) -> None:
        self.check_current()

    def check_current(self) -> None:
        """PEFT changes a model in place, so a script may expect this handle to have the adapter."""
        if self._adapted:
            raise OnefitError(
                f"{self!r} is the base of an adapter that has been trained. "
                "Use trainer.model or trainer.llm for the trained model, or call from_pretrained again for the base."
            )

    def begin_training(self, engine: Engine) -> None:
        """From here on the handle stands for the weights in `engine`."""
        self.engine, engine.trained = engine, True

    def reads_files_of(self, other: "Model") -> bool:
        return self._folders() == other._folders()

    def quantized_as(self, other: "Model") -> bool:
        return self._quantization == other._quantization

    def trained_core(self) -> _core.Engine | None:
        """The engine whose weights a further trainer takes over, once one has changed them."""
        return self.engine.core if self.engine is not None and self.engine.trained else None

    def core_options(
        self, config: EngineConfig, tokenizer: "Tokenizer | None", *, is_policy: bool = True
    ) -> tuple[_core.ModelOptions, _core.EngineOptions]:
        """Downloads the weights, unless the run reads none. The config's `quantization` is for the policy alone."""
        self._on_demand.close()  # The new engine gets its memory.
        engine = place(config, self._options.device())
        config.check_replicas(self.count_replicas(engine))
        engine.speculative = _speculative_options(config)
        model = self._model_options(config, tokenizer)
        if is_policy and config.quantization:
            self._quantize(
                model, named_quantization(config.quantization, self._quantization, self._stored_quantization())
            )
        return model, engine

    def frozen_options(self, config: EngineConfig) -> _core.ModelOptions:
        """For another model's trainer, which reads the files."""
        if self._adapted or self.trained_core() is not None:
            raise OnefitError(
                f"{self!r} stands for weights that a trainer has changed, and a teacher or a reward model is read from "
                "files. Write it with save_model, and pass that folder."
            )
        return self.core_options(config, None, is_policy=False)[0]

    def count_replicas(self, engine: _core.EngineOptions) -> int:
        """A further trainer keeps the placement of the one that it takes over from."""
        previous = self.trained_core()
        return previous.plan().settings.get("data_parallel_size", 1) if previous else count_replicas(engine)

    def _model_options(self, config: EngineConfig, tokenizer: "Tokenizer | None") -> _core.ModelOptions:
        if config.trust_remote_code:
            self._check_code()
        formats = {config.load_format, self._options.load_format}
        use_safetensors = True if "safetensors" in formats else self._options.use_safetensors
        dummy = "dummy" in formats or (config.target is not None and not self.has_weights())
        if not dummy and config.target is None:
            self._source.with_weights(use_safetensors)
        model = self._describe(dummy=dummy, use_safetensors=use_safetensors)
        model.dtype, model.prefers_fp16 = self._precision(config)
        if tokenizer is not None and self.is_classifier:
            model.pad_token = tokenizer.pad_token_id
        elif tokenizer is not None:
            model.tokenizer_size = len(tokenizer)
            model.end_tokens = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return model

    def _check_code(self) -> None:
        check_model_code(self.name_or_path, vars(self.config), self._auto_class())
        for folder in self._folders():
            if (path := folder / "tokenizer_config.json").exists():
                check_tokenizer_code(folder, read_json_object(path))

    def _precision(self, config: EngineConfig) -> tuple[str, bool]:
        """The dtype, and whether "auto" is to mean fp16 on every GPU."""
        dtype = (self._options.dtype or "auto") if config.dtype == "auto" else config.dtype
        dtype = _DTYPE_SPELLINGS.get(dtype, dtype)
        quantization = self._quantization
        asked = None
        if isinstance(quantization, BitsAndBytesConfig) and quantization.load_in_4bit:
            asked = quantization.bnb_4bit_compute_dtype
        if asked == "float32" and dtype in ("bfloat16", "float16"):
            raise OnefitError(
                'bnb_4bit_compute_dtype="float32", which is the default in transformers, does not go with '
                f'dtype="{dtype}". Set bnb_4bit_compute_dtype="{dtype}", or leave out dtype.'
            )
        if dtype == "auto" and (asked or self._stored_quantization().get("bnb_4bit_compute_dtype")) == "float32":
            dtype = "float32"
        mixed = config.mixed_precision()
        fp16 = mixed == "fp16" or (asked == "float16" and mixed != "bf16")
        if dtype == "auto" and mixed == "no" and not fp16:
            log.info("bf16=False, so the model is in float32. bf16=True takes less memory, and a GPU less time.")
            return "float32", False
        if fp16 and dtype not in ("auto", "float16"):
            log.info("The model is in %s, which comes before the float16 that was also asked for.", dtype)
        return dtype, fp16

    def _stored_quantization(self) -> dict[str, Any]:
        stored = getattr(self.config, "quantization_config", None)
        return stored if isinstance(stored, dict) else {}

    def _quantize(self, model: _core.ModelOptions, quantization: Quantization) -> None:
        model.quantization, stored = quantization.to_core(), self._stored_quantization()
        if model.quantization is None or not stored:
            return
        if (method := stored.get("quant_method", "bitsandbytes")) != quantization.quant_method:
            raise OnefitError(
                f"{self.name_or_path} holds {method} weights, which are not quantised again as "
                f"{quantization.quant_method}. Leave that option out, or open the model that they were made from."
            )
        if differing := quantization.differences(stored):  # To quantise again would only add a second error.
            log.warning("%s is quantised already, and keeps its own %s.", self.name_or_path, " and ".join(differing))

    def has_weights(self) -> bool:
        return any(self.folder.glob("*.safetensors")) or any(self.folder.glob("pytorch_model*.bin"))

    def _describe(self, *, dummy: bool, use_safetensors: bool | None = None) -> _core.ModelOptions:
        model = _core.ModelOptions()
        model.folder, model.dummy = self.folder, dummy
        model.name = str(self._source.local_folder or self.name_or_path)
        model.revision = self._source.commit or ""
        model.scalar_head = self.is_classifier
        model.vocab_size = self.config.vocab_size if self.is_resized() else 0
        self._quantize(model, self._quantization)
        if not dummy:
            model.tensors = torch_files.index_model(self.folder, use_safetensors)
        return model


def _speculative_options(config: EngineConfig) -> _core.SpeculativeOptions | None:
    """Downloads a draft model's weights, unless the run reads none."""
    if not (fields := config.speculation()):
        return None
    with blame("speculative_config"):
        speculation = SpeculativeConfig(**fields)
        options = speculation.core_options()
        if (name := speculation.draft_model()) is not None:
            load = LoadOptions(revision=speculation.revision)
            draft = Model(Source.of(name, load), load) if isinstance(name, str | os.PathLike) else check_handle(name)
            draft.check_language_model()
            options.model = draft._model_options(config, None)
    return options


def check_handle(model: object) -> Model:
    if not isinstance(model, Model):
        raise OnefitError(
            f"onefit reads weights from files, so it cannot use this {type(model).__name__}. {_remedy_for(model)}"
        )
    return model


def _remedy_for(model: object) -> str:
    """How to open the same weights as those of a live PyTorch model."""
    name = getattr(model, "name_or_path", None) or "NAME_OR_FOLDER"
    quantized = ", quantization_config=..." if getattr(model, "is_quantized", False) else ""
    base = f"onefit.AutoModelForCausalLM.from_pretrained({name!r}{quantized})"
    if getattr(model, "peft_config", None):
        return (
            "Write its adapter with save_pretrained(folder), and pass "
            f"onefit.PeftModel.from_pretrained({base}, folder, is_trainable=True). "
            "For a new adapter, use onefit.get_peft_model in place of PEFT's."
        )
    return f"Pass {base}, or, if you changed the weights, the folder that their save_pretrained writes."
