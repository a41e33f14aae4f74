"""From a request's JSON to what the engine is to do. This may take a while, so it runs outside the event loop."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from onefit import _core
from onefit.config.sampling import SamplingParams
from onefit.config.server import ServerConfig
from onefit.data.chat import Template, read_messages
from onefit.data.image_parts import mark_images, sources_in
from onefit.errors import OnefitError, blame
from onefit.images.requests import PromptImages
from onefit.inference.inputs import InputProcessor, read_prompt
from onefit.models.tokenizer import check_text, require
from onefit.server.choices import ChatChoice, Choice, Json, TextChoice, Vocabulary
from onefit.server.history import arranged
from onefit.server.limits import MAX_TOKENIZED, PromptEncoder, TimedConstraint, check_logprobs, check_shape
from onefit.server.protocol import (
    MAX_COMPLETIONS,
    ChatRequest,
    CompletionRequest,
    Conversation,
    DetokenizeRequest,
    SamplingRequest,
    TokenizeRequest,
)
from onefit.server.reasoning import EffortTranslator
from onefit.server.registry import ModelRegistry, ServedAdapter
from onefit.server.reply_plan import ReplyPlan, ReplyPlanner
from onefit.server.tool_calls import read_tools


@dataclass
class GenerationRequest:
    """A completion or chat request, checked and tokenised: one engine request for each of its prompts."""

    model: str
    body: SamplingRequest
    requests: list[_core.Request]
    choices: list[Choice]  # `body.n` for each request.
    prompt_tokens: int
    repeats_prompt: bool  # Whether each choice opens with the prompt's text or log-probabilities, which is long work.
    max_new_tokens: int | None  # Over all choices.
    only_echoes: bool = False
    prompt_fields: Json = field(default_factory=dict)  # What a chat response tells of its prompt.


class RequestProcessor:
    def __init__(
        self, inputs: InputProcessor, registry: ModelRegistry, defaults: SamplingParams, config: ServerConfig
    ) -> None:
        self._inputs = inputs
        self._engine = engine = inputs.engine
        self._registry = registry
        self._defaults = defaults
        self._config = config
        self._template = config.template()
        self._vocabulary = Vocabulary(engine)
        self._encoder = PromptEncoder(engine, registry.max_model_len)

    @functools.cached_property
    def _planner(self) -> ReplyPlanner:
        return ReplyPlanner(self._engine, self._vocabulary, self._config)

    @functools.cached_property
    def _efforts(self) -> EffortTranslator:
        return EffortTranslator(require(self._engine.tokenizer))

    def completion(self, fields: Json) -> GenerationRequest:
        body = CompletionRequest(**fields)
        several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        given = body.prompt if several else [body.prompt]
        self._check_count(body, len(given))
        if not all(isinstance(each, str | list) for each in given):
            raise OnefitError("prompt must be text, a list of token ids, or a list of either.")
        adapter = self._registry.adapter(body.model)
        prompts = [self._read_prompt(each, add_special_tokens=body.add_special_tokens) for each in given]

        only_echoes = body.echo and body.max_tokens == 0
        scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
        params = body.sampling(
            self._defaults,
            max_tokens=1 if only_echoes else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=max(scored) if scored and min(scored) >= 0 else body.prompt_logprobs,
        )
        options: Json = {"echo": body.echo, "only_echoes": only_echoes, "prompt_logprobs": body.prompt_logprobs}
        generation = self._generation(
            body,
            params,
            adapter,
            [ids for _, ids in prompts],
            lambda index, _: TextChoice(
                self._vocabulary, params, prompts[index], with_token_ids=body.return_token_ids, **options
            ),
        )
        generation.only_echoes = only_echoes
        generation.repeats_prompt |= body.echo or (body.return_token_ids and body.n > 1)
        return generation

    def chat(self, fields: Json, *, has_blocks: bool = False, max_calls: int | None = None) -> GenerationRequest:
        """`has_blocks` is for the APIs in which reasoning always has a place of its own."""
        body = ChatRequest(**fields)
        self._check_count(body, 1)
        if body.top_logprobs and not body.logprobs:
            raise OnefitError("top_logprobs needs logprobs to be true.")
        adapter = self._registry.adapter(body.model)
        template = self._chat_template(body, adapter)
        text, images = self._render(body, template)
        ids = self._encoder.checked(
            images.expand(self._encoder.prompt(text, add_special_tokens=body.add_special_tokens))
        )

        params = body.sampling(
            self._defaults,
            max_tokens=body.max_tokens if body.max_tokens is not None else self._defaults.given().get("max_tokens"),
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        own_format = (adapter and adapter.chat.response_template) or template.tokenizer.response_template
        room = self._registry.max_model_len - len(ids)
        plan = self._planner.plan(body, params, template, text, own_format, room=room, has_blocks=has_blocks)
        params = plan.params
        options: Json = {"body": body, "output_format": plan.output_format, "forced": plan.forced}
        options["max_calls"] = max_calls
        generation = self._generation(
            body,
            params,
            adapter,
            [ids],
            lambda _, index: ChatChoice(self._vocabulary, params, ids, is_first=index == 0, **options),
            plan,
            images.tiles,
        )
        if body.return_token_ids:
            generation.prompt_fields["prompt_token_ids"] = ids
        if body.return_prompt_text:
            generation.prompt_fields["prompt_text"] = text
        return generation

    def count_tokens(self, fields: Json) -> int:
        """Of a chat request's prompt."""
        body = ChatRequest(**fields)
        text, images = self._render(body, self._chat_template(body, self._registry.adapter(body.model)))
        return len(images.expand(self._encoder.any_text(text, add_special_tokens=body.add_special_tokens)))

    def tokenizer_info(self) -> Json:
        tokenizer = require(self._engine.tokenizer)
        return {
            "tokenizer_class": type(tokenizer).__name__,
            "chat_template": self._template or tokenizer.chat_template,
            "model_max_length": tokenizer.model_max_length,
            **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
        }

    def tokenize(self, fields: Json) -> Json:
        body = TokenizeRequest(**fields)
        adapter = self._registry.adapter(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise OnefitError("Give either prompt or messages.")
        if body.prompt is None:
            text, images = self._render(body, self._chat_template(body, adapter))
        else:
            text, images = check_text("prompt", body.prompt), PromptImages()
        adds = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        ids = images.expand(self._encoder.any_text(text, add_special_tokens=adds))
        pieces = require(self._engine.tokenizer).convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": self._registry.max_model_len, "tokens": ids, "token_strs": pieces}

    def detokenize(self, fields: Json) -> Json:
        limit = max(MAX_TOKENIZED, self._registry.max_model_len)
        if isinstance(fields.get("tokens"), list) and len(fields["tokens"]) > limit:
            raise OnefitError(f"tokens may have {limit:,} ids. Send them in parts.")
        body, tokenizer = DetokenizeRequest(**fields), require(self._engine.tokenizer)
        self._registry.adapter(body.model)
        size = len(self._engine.token_bytes)
        if body.tokens is None or not all(0 <= token < size for token in body.tokens):
            raise OnefitError(f"tokens must be a list of ids from 0 to {size - 1}.")
        return {"prompt": tokenizer.backend_tokenizer.decode(body.tokens, skip_special_tokens=False)}

    def _check_count(self, body: SamplingRequest, prompts: int) -> None:
        if body.n * prompts > MAX_COMPLETIONS:
            raise OnefitError(f"n times the number of prompts may be {MAX_COMPLETIONS}, not {body.n * prompts}.")

    def _read_prompt(self, given: str | list[int], *, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        with blame("prompt"):
            text, ids = read_prompt(given if isinstance(given, str) else self._encoder.checked(given))
        return text, self._encoder.prompt(text or "", add_special_tokens=add_special_tokens) if ids is None else ids

    def _chat_template(self, conversation: Conversation, adapter: ServedAdapter | None) -> Template:
        tokenizer = require(self._engine.tokenizer)
        # Such as another template, which would be the client's code.
        if taken := (conversation.chat_template_kwargs or {}).keys() & {
            "self",
            "messages",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        }:
            raise OnefitError(f"chat_template_kwargs cannot set {min(taken)}.")
        read_tools(conversation.tools or [])  # Or the template would be blamed for bad ones.
        own = adapter.chat.variables(tokenizer, with_tools=bool(conversation.tools)) if adapter else {}
        template = Template(
            tokenizer,
            tools=conversation.tools or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            **{"chat_template": self._template} | own,
        )
        template.variables |= self._efforts.variables(conversation, template.source)
        return template

    def _generation(
        self,
        body: SamplingRequest,
        params: SamplingParams,
        adapter: ServedAdapter | None,
        prompts: list[list[int]],
        make_choice: Callable[[int, int], Choice],
        plan: ReplyPlan | None = None,
        images: Sequence[_core.Image] = (),
    ) -> GenerationRequest:
        """`make_choice` gets the index of the prompt, and that of its completion."""
        max_new_tokens = check_logprobs(params, prompts, self._registry.max_model_len, streams=body.stream)
        engine = self._engine
        ending = adapter.chat.ending(params, engine.tokenizer) if adapter else params
        core_params = self._inputs.core_params(ending, plan.reasoning if plan else None)
        constraint = None
        if params.structured_outputs is not None:
            compiled: Any = core_params.constraint  # It comes back as it was set, with our own class of mask.
            constraint = core_params.constraint = TimedConstraint(compiled, len(engine.token_bytes))
        if plan and plan.budget:
            core_params.constraint = functools.partial(plan.budget.start, constraint)
        requests = [_core.Request(ids, core_params, adapter.weights if adapter else None, images) for ids in prompts]
        choices = [make_choice(prompt, index) for prompt in range(len(prompts)) for index in range(body.n)]
        model, prompt_tokens = body.model or self._registry.base_name, sum(map(len, prompts))
        repeats_prompt = params.prompt_logprobs is not None
        return GenerationRequest(model, body, requests, choices, prompt_tokens, repeats_prompt, max_new_tokens)

    def _render(self, conversation: Conversation, template: Template) -> tuple[str, PromptImages]:
        messages = read_messages("messages", mark_images(conversation.messages))
        check_shape({"messages": messages})  # Again, since the arguments of calls came as text.
        ordered = arranged(messages, template)
        text, sources = template.render(ordered), sources_in(ordered)
        with blame("messages"):
            if len(sources) != len(sources_in(messages)):
                raise OnefitError("a system turn cannot hold an image.")
            images = self._inputs.open_images(sources, prepares_now=True)
            return images.write(text), images
