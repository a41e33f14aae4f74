"""vLLM's offline interface."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

from onefit import _core
from onefit.config.chat_template import read_chat_template
from onefit.config.llm import LLMConfig, sampling_defaults
from onefit.config.options import refuse, report_unneeded
from onefit.config.sampling import SamplingParams
from onefit.config.server import ServerConfig
from onefit.config.values import plain
from onefit.console import log, progress_bar
from onefit.data.chat import Template, is_conversation, read_messages
from onefit.data.image_parts import mark_images, sources_in
from onefit.errors import OnefitError, blame
from onefit.images.processors import ImageProcessor, open_processor, read_settings
from onefit.images.requests import RequestImages, split_prompt
from onefit.inference.adapter_chat import read_adapter_chat
from onefit.inference.inputs import Adapters, InputProcessor, LoRARequest, Prompt, Sampling, one_each, read_prompt
from onefit.inference.outputs import RequestOutput, RequestState
from onefit.models.auto import as_model
from onefit.models.engine import Engine
from onefit.models.hub import read_json_object
from onefit.models.model import Model, ModelLike
from onefit.models.tokenizer import AutoTokenizer, Tokenizer, check_tokenizer, require
from onefit.models.towers import has_tower
from onefit.plan import MemoryReport, Plan, memory_report

if TYPE_CHECKING:
    from onefit.server.frontend import Frontend
    from onefit.server.server import Server

Conversation = Sequence[Mapping[str, Any]]
_Listener = Callable[[Sequence[_core.NewToken]], None]


class LLM:
    """Generates from a hub name, a folder or a handle. The options are the fields of `LLMConfig`.

    The handle of a model that a trainer has trained gives that trainer's engine, with no second copy.
    """

    _for_text: tuple[Model, LLMConfig] | None  # How it was opened, if that left a vision tower out.
    _chat_template: str | None = None  # In place of the tokenizer's.

    def __init__(self, model: ModelLike, **options: Any) -> None:
        config = LLMConfig(**options)
        self._chat_template = read_chat_template(config.chat_template)
        handle = as_model(model, **config.hub_options())
        handle.check_current()
        if handle.engine is not None and handle.engine.trained:
            if others := [name for name in options if name != "chat_template"]:
                raise OnefitError(f"A trainer has placed this model already. Leave out {', '.join(others)}.")
            self._attach(handle.engine, handle, {})
            return
        self._open(handle, config, plan_engine(handle, config))

    def _open(self, handle: Model, config: LLMConfig, engine: Engine) -> None:
        self._attach(engine, handle, config.default_overrides(), own_defaults=config.generation_config == "auto")
        if engine.images is None and config.image_limit() is None and has_tower(vars(handle.config)):
            self._for_text = (handle, config)
        if config.target is None:
            try:
                self._engine.load(show_progress=config.use_tqdm_on_load)
            except BaseException:
                self.close()
                raise

    @classmethod
    def on_engine(cls, engine: Engine, model: Model) -> Self:
        llm = cls.__new__(cls)
        llm._attach(engine, model, {})
        return llm

    def _attach(self, engine: Engine, model: Model, overrides: dict[str, Any], *, own_defaults: bool = True) -> None:
        self._engine = engine
        self._generates = not model.is_classifier
        self._for_text = None
        vars(self).pop("_inputs", None)
        self._name = model.name_or_path
        self._defaults_folder = model.folder if own_defaults else None
        self._overrides = overrides
        self._request_ids = itertools.count()

    @functools.cached_property
    def _inputs(self) -> InputProcessor:
        if not self._generates:
            raise OnefitError("A reward model gives values, and cannot generate. Use trainer.predict.")
        return InputProcessor(self._engine)

    def _make_room_for(self, sources: Sequence[Sequence[object]]) -> None:
        """The first images have the model opened again, with its tower."""
        if not any(sources) or self._for_text is None or self._engine.server is not None:
            return
        (handle, config), request_ids = self._for_text, self._request_ids
        processor = open_processor(
            handle.folder, vars(handle.config), self._engine.tokenizer, config.mm_processor_kwargs
        )
        log.info('Opening the model again, with its vision tower. limit_mm_per_prompt={"image": 4} loads it at once.')
        self.close()
        try:
            self._open(handle, config, _plan(handle, config, self._engine.tokenizer, processor))
        except Exception:
            self._open(handle, config, _plan(handle, config, self._engine.tokenizer, None))
            raise
        finally:
            self._request_ids = request_ids

    @property
    def plan(self) -> Plan:
        return Plan.from_core(self._engine.core.plan())

    def estimate_seconds(self, num_prompts: int, prompt_tokens: int, max_tokens: int, n: int = 1) -> float:
        """About how long `generate` takes for so many different prompts, if every completion runs to `max_tokens`."""
        return self._engine.core.estimate_seconds(num_prompts, prompt_tokens, max_tokens, n)

    def memory(self) -> MemoryReport:
        """What each device in use really holds, in bytes."""
        return memory_report(self._engine.core.memory())

    def close(self) -> None:
        """Gives all memory back, once its server has ended."""
        self._for_text = None
        if self._engine.inherited:
            return
        if self._engine.server is not None:
            self._engine.server.close()
        self._engine.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def serve(self, config: ServerConfig | None = None, **options: Any) -> "Server":
        """Starts an OpenAI-compatible server in the background. The options are the fields of `ServerConfig`."""
        from onefit.server.server import Server  # aiohttp takes a while to import.

        return Server(self.frontend(ServerConfig.adopt(config, **options)))

    def frontend(self, config: ServerConfig) -> "Frontend":
        """What answers API requests, for a server or a batch file."""
        from onefit.server.frontend import Frontend

        if not config.chat_template and self._chat_template:
            config = ServerConfig.adopt(config, chat_template=self._chat_template)
        return Frontend(self._inputs, self._name, self.get_default_sampling_params(), config)

    def get_tokenizer(self) -> Tokenizer:
        return require(self._engine.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request with no parameters gets: the defaults, changed by the model's generation_config.json."""
        path = self._defaults_folder and self._defaults_folder / "generation_config.json"
        saved = read_json_object(path) if path and path.exists() else {}
        with blame(path):
            return sampling_defaults({**saved, **self._overrides})

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        **unsupported_options: object,
    ) -> list[RequestOutput]:
        """One output a prompt, in order. A prompt is text, token ids, or a dict of vLLM's, which may have images."""
        refuse(**unsupported_options)
        given: Any = plain(prompts)  # An array or a tensor becomes a list.
        several = isinstance(given, Sequence) and not isinstance(given, str)
        listed = given if several and not (given and isinstance(given[0], Integral)) else [given]
        split = [split_prompt(each) for each in listed]
        read, sources = [read_prompt(each) for each, _ in split], [own for _, own in split]
        self._make_room_for(sources)
        defaults = self.get_default_sampling_params
        return self._run(
            self._inputs.requests(read, sampling_params, lora_request, defaults, sources=sources), use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Sampling = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_text: Callable[[str], None] | None = None,
        **unsupported_options: object,
    ) -> list[RequestOutput]:
        """Answers one conversation or a list of them. `on_text` gets the pieces of a single answer as they come."""
        refuse(**unsupported_options)
        tokenizer = self.get_tokenizer()
        conversations = (
            list(messages) if isinstance(messages, Iterable) and not is_conversation(messages) else [messages]
        )
        adapters = one_each("lora_request", LoRARequest, lora_request, len(conversations))

        def template_of(adapter: LoRARequest | None) -> Template:
            variables = {
                "chat_template": chat_template or self._chat_template,
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "tools": tools or None,
            }
            if adapter and chat_template is None:
                variables |= read_adapter_chat(adapter.folder).variables(tokenizer, with_tools=bool(tools))
            return Template(tokenizer, **{**variables, **(chat_template_kwargs or {})})

        templates = {adapter: template_of(adapter) for adapter in set(adapters)}
        read = [read_messages("messages", mark_images(each)) for each in conversations]
        texts = [templates[adapter].render(each) for each, adapter in zip(read, adapters, strict=True)]
        sources = list(map(sources_in, read))
        self._make_room_for(sources)
        states = self._inputs.requests(
            [(text, None) for text in texts],
            sampling_params,
            lora_request,
            self.get_default_sampling_params,
            templated=True,
            sources=sources,
        )
        return self._run(states, use_tqdm) if on_text is None else self._stream(states, on_text)

    def _complete(self, states: list[RequestState], listener: _Listener) -> list[RequestOutput]:
        """The listener runs after each step, which is also when Python can see Ctrl-C."""
        distinct = {id(state.params): state.params for state in states}
        params = {key: self._inputs.core_params(each) for key, each in distinct.items()}
        requests = [_core.Request(state.ids, params[id(state.params)], state.adapter, state.images) for state in states]
        results = self._engine.core.generate(requests, listener)
        return [state.output(str(next(self._request_ids)), each) for state, each in zip(states, results, strict=True)]

    def _run(self, states: list[RequestState], use_tqdm: bool) -> list[RequestOutput]:
        total, done = sum(state.params.n for state in states), 0
        with progress_bar("generating", enabled=use_tqdm) as show:

            def count(tokens: Sequence[_core.NewToken]) -> None:
                nonlocal done
                done += sum(token.last for token in tokens)
                show(done, total)

            return self._complete(states, count)

    def _stream(self, states: list[RequestState], on_text: Callable[[str], None]) -> list[RequestOutput]:
        if [state.params.n for state in states] != [1]:
            raise OnefitError("on_text follows one answer. Give one conversation, with n=1.")
        state = states[0]
        held_back = max(map(len, state.params.stop_strings()), default=0)  # It may be the start of a stop string.
        tokens: list[int] = []
        sent = 0

        def send(text: str) -> None:
            nonlocal sent
            if len(text) > sent:
                on_text(text[sent:])
                sent = len(text)

        def follow(new: Sequence[_core.NewToken]) -> None:
            tokens.extend(each.token for each in new if not each.last)
            text = state.decode(tokens).rstrip("\N{REPLACEMENT CHARACTER}")
            send(text[: max(0, len(text) - held_back)])

        outputs = self._complete(states, follow)
        send(outputs[0].outputs[0].text)
        return outputs


def plan_engine(model: Model, config: LLMConfig) -> Engine:
    """Reads no weights."""
    report_unneeded(config.unneeded())
    tokenizer = config.tokenizer
    if config.skip_tokenizer_init:
        tokenizer = None
    elif tokenizer is None and config.tokenizer_revision is None:
        tokenizer = model.find_tokenizer()
    elif tokenizer is None or isinstance(tokenizer, str):
        hub = config.hub_options() | {
            "revision": config.tokenizer_revision,
            "trust_remote_code": config.trust_remote_code,
        }
        tokenizer = AutoTokenizer.from_pretrained(tokenizer or model.name_or_path, **hub)
    tokenizer = check_tokenizer("tokenizer", tokenizer)
    processor = None
    if _takes_images(model, config):
        processor = open_processor(model.folder, vars(model.config), tokenizer, config.mm_processor_kwargs)
    return _plan(model, config, tokenizer, processor)


def _takes_images(model: Model, config: LLMConfig) -> bool:
    """From the start. Models that are made for text as well load their tower only when they are told to."""
    if (limit := config.image_limit()) is not None:
        return limit > 0
    if config.mm_processor_kwargs or config.allowed_media_domains or config.allowed_local_media_path:
        return True
    is_for_images = getattr(model.config, "model_type", None) in ("idefics3", "qwen3_vl", "smolvlm")
    return is_for_images and read_settings(model.folder) is not None


def _plan(model: Model, config: LLMConfig, tokenizer: "Tokenizer | None", processor: ImageProcessor | None) -> Engine:
    images = processor and RequestImages(processor, config)
    model = model.with_quantization(config.quantization_config or None)
    source, placement = model.core_options(config, tokenizer)
    with blame("hf_overrides must hold what JSON can", TypeError):
        source.config_overrides = json.dumps(config.hf_overrides) if config.hf_overrides else ""
    source.vision = processor.vision_options() if processor else None
    engine = Engine(_core.Engine(source, placement), tokenizer)
    engine.images = images
    return engine
