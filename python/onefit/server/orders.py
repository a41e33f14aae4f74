"""From a request's JSON to what the engine is to do. This may take a while, so it runs outside the event loop."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from onefit import _core
from onefit.chat import Template, read_messages
from onefit.engine import Engine
from onefit.errors import OnefitError, blame
from onefit.llm import read_prompt
from onefit.options import unsupported
from onefit.sampling import SamplingParams
from onefit.server.bodies import (
    MOST_COMPLETIONS,
    ChatRequest,
    CompletionRequest,
    Conversation,
    DetokenizeRequest,
    Sampled,
    TokenizeRequest,
)
from onefit.server.catalog import Catalog
from onefit.server.choices import ChatChoice, Choice, Json, Spelling, TextChoice
from onefit.server.config import ServerConfig
from onefit.server.text import THINK, ReplyStream
from onefit.tokenizer import check_text, encode, require


@dataclass
class Order:
    kind: Literal["chat", "text"]
    model: str
    body: Sampled
    requests: list[_core.Request]
    choices: list[Choice]  # `body.n` for each request.
    prompt_tokens: int
    only_echoes: bool = False


class Orders:
    def __init__(self, engine: Engine, catalog: Catalog, defaults: SamplingParams, config: ServerConfig) -> None:
        self._engine = engine
        self._catalog = catalog
        self._defaults = defaults
        self._reasons = config.reasoning_parser is not None
        self._template = config.template()
        self._spelling = Spelling(engine)

    def completion(self, fields: Json) -> Order:
        body = CompletionRequest(**fields)
        several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if several else [body.prompt]
        self._check_count(body, len(given))
        if not all(isinstance(each, str | list) for each in given):
            raise OnefitError("prompt must be text, a list of token ids, or a list of either.")
        with blame("prompt"):
            read = [read_prompt(each) for each in given]
        prompts = [
            (text, self._encode(text or "", body.add_special_tokens) if ids is None else ids) for text, ids in read
        ]

        only_echoes = body.echo and body.max_tokens == 0
        scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        params = body.sampling(
            self._defaults,
            max_tokens=1 if only_echoes else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=max(scored) if scored and min(scored) >= 0 else body.prompt_logprobs,
        )
        options: Json = {"only_echoes": only_echoes, "prompt_logprobs": body.prompt_logprobs}
        order = self._order(
            "text",
            body,
            params,
            [ids for _, ids in prompts],
            lambda index: TextChoice(
                self._spelling,
                params,
                with_token_ids=body.return_token_ids,
                echo=prompts[index] if body.echo else None,
                **options,
            ),
        )
        order.only_echoes = only_echoes
        return order

    def chat(self, fields: Json) -> Order:
        conversation, rest = _split_off_conversation(fields)
        body = ChatRequest(**rest)
        self._check_count(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise OnefitError("top_logprobs needs logprobs to be true.")
        tools = _read_tools(conversation.tools or [])
        text = self._render(conversation)
        params = body.sampling(
            self._defaults,
            max_tokens=body.max_tokens if body.max_tokens is not None else self._defaults.given().get("max_tokens"),
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=_forced_call(body.tool_choice, tools),
        )
        reasons = self._reasons and params.structured_outputs is None
        options: Json = {
            "reasons": reasons,
            "is_thinking": reasons and text.rstrip().endswith(THINK),
            "tools": [] if body.tool_choice == "none" else list(tools),
        }
        return self._order(
            "chat",
            body,
            params,
            [self._encode(text, add_special_tokens=False)],
            lambda index: ChatChoice(
                self._spelling,
                params,
                with_token_ids=body.return_token_ids,
                reply=ReplyStream(**options),
                one_call=not body.parallel_tool_calls,
            ),
        )

    def tokenize(self, fields: Json) -> Json:
        conversation, rest = _split_off_conversation(fields)
        body = TokenizeRequest(**rest)
        self._catalog.adapter(body.model)
        if (body.prompt is None) == (conversation.messages is None):
            raise OnefitError("Give either prompt or messages.")
        if body.prompt is None:
            ids = self._encode(self._render(conversation), rest.get("add_special_tokens", False))
        else:
            ids = self._encode(check_text("prompt", body.prompt), body.add_special_tokens)
        pieces = require(self._engine.tokenizer).convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self._catalog.max_model_len, "tokens": ids, "token_strs": pieces}

    def detokenize(self, fields: Json) -> Json:
        body, tokenizer = DetokenizeRequest(**fields), require(self._engine.tokenizer)
        self._catalog.adapter(body.model)
        size = len(self._engine.token_bytes)
        if body.tokens is None or not all(0 <= token < size for token in body.tokens):
            raise OnefitError(f"tokens must be a list of ids from 0 to {size - 1}.")
        return {"prompt": tokenizer.backend_tokenizer.decode(body.tokens, skip_special_tokens=False)}

    def _check_count(self, body: Sampled, prompts: int) -> None:
        if body.n * prompts > MOST_COMPLETIONS:
            raise OnefitError(f"n times the number of prompts may be {MOST_COMPLETIONS}, not {body.n * prompts}.")

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return encode(self._engine.tokenizer, [text], templated=not add_special_tokens)[0]

    def _render(self, conversation: Conversation) -> str:
        tokenizer, variables = require(self._engine.tokenizer), conversation.chat_template_kwargs or {}
        # Such as another template, which would be the client's code.
        if taken := variables.keys() & {
            "self",
            "messages",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        }:
            raise OnefitError(f"chat_template_kwargs cannot set {min(taken)}.")
        template = Template(
            tokenizer,
            chat_template=self._template,
            tools=conversation.tools or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **variables,
        )
        return template.render(read_messages("messages", conversation.messages))

    def _order(
        self,
        kind: Literal["chat", "text"],
        body: Sampled,
        params: SamplingParams,
        prompts: list[list[int]],
        make_choice: Callable[[int], Choice],
    ) -> Order:
        adapter, core_params = self._catalog.adapter(body.model), self._engine.core_params(params)
        requests = [_core.Request(ids, core_params, adapter) for ids in prompts]
        choices = [make_choice(index) for index in range(len(prompts)) for _ in range(body.n)]
        return Order(kind, body.model or self._catalog.base_name, body, requests, choices, sum(map(len, prompts)))


def _split_off_conversation(fields: Json) -> tuple[Conversation, Json]:
    own = set(Conversation.names()) - {"model"}
    conversation = Conversation(**{name: value for name, value in fields.items() if name in own})
    return conversation, {name: value for name, value in fields.items() if name not in own}


def _read_tools(tools: list[Json]) -> dict[str, Json]:
    """The schema of each one's arguments."""
    schemas = {}
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if isinstance(
                function.get("parameters") or {}, dict
            ):
                schemas[name] = function.get("parameters") or {"type": "object", "additionalProperties": False}
            case _:
                raise OnefitError(
                    'Each of tools must be {"type": "function", "function": {"name": ..., "parameters": {...}}}.'
                )
    return schemas


def _forced_call(choice: object, tools: dict[str, Json]) -> Json | None:
    """The constraint that makes the answer one bare call."""
    match choice:
        case "none" | "auto":
            return None
        case "required" if tools:
            allowed = tools
        case {"type": "function", "function": {"name": str(name)}} if name in tools:
            allowed = {name: tools[name]}
        case _:
            raise unsupported("tool_choice", choice, "It must name one of the request's tools.")

    def call_of(index: int, name: str) -> Json:
        arguments: Any = {"$id": f"urn:tool:{index}", **allowed[name]}  # Its references stay within it.
        properties = {"name": {"const": name}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}

    return {"json": {"anyOf": [call_of(index, name) for index, name in enumerate(allowed)]}}
