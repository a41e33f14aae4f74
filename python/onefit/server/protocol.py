"""What the routes take. As everywhere, a field is honoured, known to change nothing, or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from onefit.config.options import Options, unsupported
from onefit.config.sampling import SamplingParams
from onefit.config.structured import without_nulls
from onefit.errors import OnefitError, blame

MAX_COMPLETIONS = 128  # Of one request, over all its prompts.
_MAX_STOPS, _MAX_BAD_WORDS, _MAX_STRING_LENGTH, _MAX_TOKEN_IDS = 32, 128, 256, 1024

_Nested = TypeVar("_Nested", bound=Options)
_StreamOption = Literal["include_usage", "continuous_usage_stats", "include_obfuscation"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Fields that only the hosted services have a use for.
HOSTED_FIELDS = frozenset(
    {"metadata", "safety_identifier", "service_tier", "session_id", "user"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)

# These differ in a request, or it has no use for them.
_NOT_AS_IN_LLM = {"logprobs", "max_tokens", "detokenize"}


def _check_strings(name: str, strings: list[str], limit: int) -> None:
    if len(strings) > limit or any(len(each) > _MAX_STRING_LENGTH for each in strings):
        raise OnefitError(f"{name} may have {limit} strings of {_MAX_STRING_LENGTH} characters.")


@dataclass(init=False)
class ModelRequest(Options):
    model: str | None = None


@dataclass(init=False)
class SamplingRequest(SamplingParams):
    model: str | None = None
    stream: bool = False
    stream_options: dict[_StreamOption, bool | None] | None = None
    response_format: dict[str, Any] | None = None
    return_token_ids: bool = False
    request_id: str | None = None  # The response's id ends with it.

    UNNEEDED = HOSTED_FIELDS
    REFUSED: ClassVar[Mapping[str, object]] = {
        "detokenize": True,
        "length_penalty": 1,
        "priority": 0,
        "stream_interval": 1,
        "thinking_token_budget": -1,
        **dict.fromkeys(("return_token_offsets", "return_tokens_as_token_ids", "store", "use_beam_search"), False),
        **dict.fromkeys(("cache_salt", "ec_transfer_params", "kv_transfer_params", "truncation_side", "vllm_xargs")),
    }

    def __init__(self, /, **fields: Any) -> None:
        Options.__init__(self, **fields)

    def sampling(self, defaults: SamplingParams, **own: Any) -> SamplingParams:
        """The request's fields over the model's defaults."""
        given = {name: value for name, value in self.given().items() if name in SamplingParams.types()}
        given = {name: value for name, value in given.items() if name not in _NOT_AS_IN_LLM}
        _check_strings("stop", self.stop_strings(), _MAX_STOPS)
        if len(self.request_id or "") > _MAX_STRING_LENGTH:
            raise OnefitError(f"request_id may have {_MAX_STRING_LENGTH} characters.")
        _check_strings("bad_words", self.bad_words or [], _MAX_BAD_WORDS)
        for name in ("allowed_token_ids", "logit_bias", "stop_token_ids"):
            if len(getattr(self, name) or ()) > _MAX_TOKEN_IDS:
                raise OnefitError(f"{name} may have {_MAX_TOKEN_IDS:,} entries.")
        return SamplingParams(**defaults.given() | given | {"structured_outputs": self.answer_constraint()} | own)

    def answer_constraint(self) -> Any:
        if (response_format := self._format()) is not None and self.structured_outputs is not None:
            raise OnefitError("Give only one of response_format and structured_outputs.")
        return response_format or self.structured_outputs

    def _format(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"json_object": True}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return {"json": schema}
        remedy = 'Its type is "text", "json_object", or "json_schema" with json_schema.schema.'
        raise unsupported("response_format", self.response_format, remedy)


@dataclass(init=False)
class Conversation(ModelRequest):
    messages: Any = None
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None

    REFUSED: ClassVar[Mapping[str, object]] = dict.fromkeys(("documents", "media_io_kwargs", "mm_processor_kwargs"))

    def __setattr__(self, name: str, value: object) -> None:
        if name == "chat_template":
            raise OnefitError(
                "chat_template is code, so no request may bring one. Start the server with --chat-template."
            )
        super().__setattr__(name, value)


@dataclass(init=False)
class CompletionRequest(SamplingRequest):
    prompt: Any = None
    echo: bool = False
    add_special_tokens: bool = True

    REFUSED: ClassVar[Mapping[str, object]] = {"prompt_embeds": None, "suffix": ""}


@dataclass(init=False)
class ChatRequest(SamplingRequest, Conversation):
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    thinking_token_budget: int = -1  # No limit.
    add_special_tokens: bool = False
    return_prompt_text: bool = False

    RENAMED: ClassVar[Mapping[str, str]] = {"max_completion_tokens": "max_tokens"}
    REFUSED: ClassVar[Mapping[str, object]] = {
        **Conversation.REFUSED,
        "echo": False,
        "function_call": "none",
        "modalities": "text",
        "return_mm_kwargs": True,
        "verbosity": "medium",
        **dict.fromkeys(("audio", "functions", "prediction")),
    }


@dataclass(init=False)
class TranslatedRequest(Options):
    """A request of another API, which is answered as a chat request. That takes these fields as they are."""

    model: Any = None
    stream: Any = None
    request_id: Any = None
    chat_template_kwargs: Any = None
    seed: Any = None
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    repetition_penalty: Any = None
    logit_bias: Any = None
    ignore_eos: Any = None
    skip_special_tokens: Any = None

    UNNEEDED = HOSTED_FIELDS
    REFUSED: ClassVar[Mapping[str, object]] = {"cache_salt": None, "priority": 0}

    def as_chat(self) -> dict[str, Any]:
        shared = {name: getattr(self, name) for name in TranslatedRequest.types()}
        return without_nulls(shared | self._translate())

    def _translate(self) -> dict[str, Any]:
        raise NotImplementedError

    @staticmethod
    def _nested(kind: type[_Nested], name: str, fields: Mapping[str, Any] | None) -> _Nested:
        """An object within the request. Its type comes first, so that an unknown one is refused as such."""
        with blame(name):
            return kind(**without_nulls({"type": None, **(fields or {})}))


@dataclass(init=False)
class TokenizeRequest(Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None  # Default: for a prompt, but not for messages.
    return_token_strs: bool = False


@dataclass(init=False)
class DetokenizeRequest(ModelRequest):
    tokens: list[int] | None = None


@dataclass(init=False)
class AdapterRequest(Options):
    lora_name: str = ""
    lora_path: str = ""
    load_inplace: bool = False

    UNNEEDED = frozenset({"lora_int_id"})
