"""Chat, Responses and Messages through the official clients, which check each answer against their own types."""

import importlib.metadata
import json
import re
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pydantic
import pytest
import tiny
from serving import HELLO, Client, events

import onefit
from onefit.cli import main
from onefit.server import async_client, limits

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"

# The model's script goes by the prompt's last token, which this template chooses.
TEMPLATE = """\
{{- tools | tojson if tools }}{{ reasoning_effort }}{{ enable_thinking }}
{%- for each in messages %}|{{ each.role }} {{ each.name }}{{ each.tool_call_id }}({{ each.reasoning_content }})
    {%- for call in each.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}{{ each.content }}
{%- endfor %}
{%- if add_generation_prompt %}{{ ending or ('@' if messages[-1].role == 'tool' else '\\n') }}{% endif %}"""
CALLING = ["<think>I will", " add.</think>", "Wait.<tool_", 'call>{"name": "add", "argum', 'ents": {"a": 1']
CALLING += [', "b": 2}}</tool_', 'call><tool_call>{"name": "now"}</tool_', "call> "]
ANSWERING = ["<think>Done", ".</think>\n", "It is", " three."]
IN_TAGS = ["<think>", "Hm.", "</think>", "\n\n", '{"name": "add", "arguments": {"a": 1, "b": 2}}']
SCRIPT = ["Ċ", *CALLING, tiny.END, "@", *ANSWERING, tiny.END, "#", *IN_TAGS, tiny.END]
THINKS_IN_TAGS = {"chat_template_kwargs": {"ending": "#"}}

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
FUNCTIONS = [{"name": "add", "description": "Adds.", "parameters": SCHEMA}, {"name": "now", "parameters": {}}]
CHAT_TOOLS = [{"type": "function", "function": each} for each in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **each} for each in FUNCTIONS]
MESSAGES_TOOLS = [{key.replace("parameters", "input_schema"): each[key] for key in each} for each in FUNCTIONS]
CALLS = [("add", {"a": 1, "b": 2}), ("now", {})]


class Call(pydantic.BaseModel):
    name: str
    arguments: dict[str, int]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([*CALLING, *ANSWERING, *IN_TAGS])
    tokenizer.chat_template = TEMPLATE
    folder = tiny.make_scripted_model(tmp_path_factory.mktemp("agent"), tokenizer, SCRIPT)
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "eos_token_id": tiny.END_ID}))
    return folder


@pytest.fixture(scope="module")
def served(folder, device):
    with onefit.LLM(folder, device=device, dtype="float32", max_model_len=512, max_num_seqs=4) as llm:
        url = llm.serve(port=0, served_model_name="base", api_key="secret", reasoning_parser="qwen3").url
        common = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
        yield SimpleNamespace(
            raw=Client(url, "secret"),
            openai=openai.OpenAI(
                base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **common
            ),
            anthropic=anthropic.Anthropic(
                base_url=url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **common
            ),
        )


@pytest.fixture
def prompts(monkeypatch):
    """Each text that the model is given."""
    texts, prompt = [], limits.PromptEncoder.prompt
    monkeypatch.setattr(
        limits.PromptEncoder, "prompt", lambda self, text, **more: texts.append(text) or prompt(self, text, **more)
    )
    return texts


@pytest.fixture(autouse=True)
def _one_token_a_turn(monkeypatch):
    monkeypatch.setattr(async_client, "_TURN_SECONDS", 0)


def second_prompt(first_id, second_id, settings=""):
    return (
        f"{json.dumps(CHAT_TOOLS)}{settings}|system ()Be brief.|user ()Hello|assistant (I will add.)"
        f'{first_id}{{"name": "add", "arguments": {{"a": 1, "b": 2}}}}{second_id}{{"name": "now", "arguments": {{}}}}'
        f"Wait.|tool add{first_id}()3|tool now{second_id}()3@"
    )


def test_a_streamed_tool_loop_in_chat(served, prompts):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    ask = {"model": "base", "tools": CHAT_TOOLS, "reasoning_effort": "low", "stream_options": {"include_usage": True}}
    with served.openai.chat.completions.stream(messages=messages, **ask) as stream:
        pieces = [each.arguments_delta for each in stream if each.type == "tool_calls.function.arguments.delta"]
        first = stream.get_final_completion()
    message = first.choices[0].message
    assert pieces == ['{"a": 1', ', "b": 2}', "{}"]
    assert [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls] == CALLS
    assert (message.reasoning, message.content, first.choices[0].finish_reason) == (
        "I will add.",
        "Wait.",
        "tool_calls",
    )
    assert first.usage.completion_tokens_details.reasoning_tokens == 2

    calls = [
        {"id": each.id, "type": "function", "function": {"name": name, "arguments": each.function.arguments}}
        for each, (name, _) in zip(message.tool_calls, CALLS, strict=True)
    ]
    messages.append({"role": "assistant", "content": "Wait.", "reasoning": message.reasoning, "tool_calls": calls})
    messages += [
        {"role": "tool", "tool_call_id": each["id"], "name": each["function"]["name"], "content": "3"} for each in calls
    ]
    with served.openai.chat.completions.stream(messages=messages, **ask) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning, message.content) == ("Done.", "It is three.")
    assert prompts[-1] == second_prompt(calls[0]["id"], calls[1]["id"], "lowTrue")


def test_a_streamed_tool_loop_in_responses(served, prompts):
    ask = {"model": "base", "instructions": "Be brief.", "tools": RESPONSES_TOOLS, "reasoning": {"effort": "low"}}
    with served.openai.responses.stream(input="Hello", **ask) as stream:
        seen, first = list(stream), stream.get_final_response()
    assert [each.sequence_number for each in seen] == list(range(len(seen)))
    assert [each.delta for each in seen if each.type.endswith(".delta")] == [
        *("I will", " add.", "Wait.", '{"a": 1', ', "b": 2}', "{}")
    ]
    reasoning, _, *calls = first.output
    assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    assert (reasoning.content[0].text, first.output_text, first.status) == ("I will add.", "Wait.", "completed")
    assert (first.usage.output_tokens, first.usage.output_tokens_details.reasoning_tokens) == (len(CALLING) + 1, 2)
    counted = served.openai.responses.input_tokens.count(input="Hello", **ask)
    assert counted.input_tokens == first.usage.input_tokens

    def without_ids(response):
        return [
            each.model_dump(exclude={"id", "call_id"}, exclude_none=True, warnings=False) for each in response.output
        ]

    assert without_ids(served.openai.responses.create(input="Hello", **ask)) == without_ids(first)

    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "3"} for each in calls]
    with served.openai.responses.stream(input=[*HELLO, *first.output, *results], **ask) as stream:
        second = stream.get_final_response()
    assert (second.output[0].content[0].text, second.output_text) == ("Done.", "It is three.")
    assert prompts[-1] == second_prompt(calls[0].call_id, calls[1].call_id, "lowTrue")


def test_a_streamed_tool_loop_in_messages(served, prompts):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    ask = {"model": "base", "system": system, "tools": MESSAGES_TOOLS, "thinking": {"type": "adaptive"}}
    api = served.anthropic.messages
    with api.stream(messages=HELLO, max_tokens=64, **ask) as stream:
        pieces = [each.partial_json for each in stream if each.type == "input_json"]
        first = stream.get_final_message()
    thinking, text, *calls = first.content
    assert pieces == ['{"a": 1', ', "b": 2}', "{}"]
    assert [(each.name, each.input) for each in calls] == CALLS
    assert (thinking.thinking, text.text, first.stop_reason) == ("I will add.", "Wait.", "tool_use")

    whole = api.create(messages=HELLO, max_tokens=64, **ask)
    assert [each.to_dict() | {"id": ""} for each in whole.content] == [
        each.to_dict(exclude_none=True) | {"id": ""} for each in first.content
    ]
    count = api.count_tokens(messages=HELLO, **ask).input_tokens
    assert count == len(prompts[-1]) == whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert whole.usage.output_tokens == first.usage.output_tokens == len(CALLING) + 1

    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "3"} for each in calls]
    turns = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    with api.stream(messages=turns, max_tokens=64, **ask) as stream:
        second = stream.get_final_message()
    assert (second.content[0].thinking, second.content[1].text) == ("Done.", "It is three.")
    assert second.stop_reason == "end_turn"
    assert prompts[-1] == second_prompt(calls[0].id, calls[1].id, "True")


def test_how_a_reply_ends_in_messages_and_responses(served, prompts):
    def message(**fields):
        return served.anthropic.messages.create(**{"model": "base", "max_tokens": 64, "messages": HELLO} | fields)

    stopped = message(stop_sequences=["ait"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == ("W", "stop_sequence", "ait")
    assert message(max_tokens=1).stop_reason == "max_tokens"
    one = message(tools=MESSAGES_TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [each.type for each in one.content] == ["thinking", "text", "tool_use"]
    continued = message(messages=[*HELLO, {"role": "assistant", "content": "So It is"}])
    assert (prompts[-1].endswith("So It is"), continued.content[0].text) == (True, " three.")

    ask = {"model": "base", "input": "Hello", "tools": RESPONSES_TOOLS, "max_output_tokens": 5}
    last = list(served.openai.responses.create(**ask, stream=True))[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [each.status for each in last.response.output] == ["completed", "completed", "incomplete"]


def test_a_constraint_starts_after_the_reasoning(served):
    ask = {"model": "base", "extra_body": THINKS_IN_TAGS}
    expected = Call(name="add", arguments=CALLS[0][1])
    message = served.openai.chat.completions.parse(messages=HELLO, response_format=Call, **ask).choices[0].message
    assert (message.reasoning, message.parsed.name) == ("Hm.", "add")
    json_object = served.openai.responses.create(input="Hello", text={"format": {"type": "json_object"}}, **ask)
    assert (json_object.output[0].type, Call.model_validate_json(json_object.output_text)) == ("reasoning", expected)

    ask |= {"messages": HELLO, "max_tokens": 64}
    schema = {"type": "json_schema", "schema": Call.model_json_schema()}
    thinking, text = served.anthropic.messages.create(**ask, output_config={"format": schema}).content
    assert (thinking.thinking, Call.model_validate_json(text.text)) == ("Hm.", expected)
    for choice in ({"type": "any"}, {"type": "tool", "name": "add"}):
        with served.anthropic.messages.stream(**ask, tools=MESSAGES_TOOLS, tool_choice=choice) as stream:
            thinking, call = stream.get_final_message().content
        assert (thinking.thinking, (call.name, call.input)) == ("Hm.", CALLS[0])


@pytest.mark.parametrize(
    ("variables", "reasoning"),
    [
        ({"ending": "#"}, "Hm."),
        ({"ending": "<think>"}, "Hm."),  # The prompt begins it.
        ({"ending": "\n"}, "I will add."),  # Its tags are parts of other tokens.
        ({"ending": "#", "enable_thinking": False}, None),
        ({"ending": "It is"}, None),  # The model does not reason.
    ],
)
@pytest.mark.parametrize(
    "constraint", [{"choice": ["yes"]}, {"regex": "yes"}, {"grammar": 'start: "yes"'}, {"grammar": 'root ::= "yes"'}]
)
def test_the_answer_keeps_its_constraint_with_or_without_reasoning(variables, reasoning, constraint, served):
    ask = {"chat_template_kwargs": variables, "structured_outputs": constraint, "logit_bias": {ord("y"): 1}}
    (choice,) = served.raw.post(CHAT, messages=HELLO, **ask).json()["choices"]
    message = choice["message"]
    assert (message.get("reasoning"), message["content"], choice["finish_reason"]) == (reasoning, "yes", "stop")


def test_max_tool_calls_bounds_the_calls_of_a_response(served):
    ask = {"model": "base", "input": "Hello", "tools": RESPONSES_TOOLS, "store": True}
    response = served.openai.responses.create(**ask, max_tool_calls=1)
    assert [each.name for each in response.output if each.type == "function_call"] == ["add"]
    assert (response.max_tool_calls, response.store) == (1, False)
    assert served.raw.post(RESPONSES, **ask, max_tool_calls=0).json()["error"]["param"] == "max_tool_calls"


def test_context_management_clears_earlier_thinking_and_refuses_other_edits(served, prompts):
    turns = list(HELLO)
    for thought in ("one", "two", "three"):
        blocks = [{"type": "thinking", "thinking": thought, "signature": ""}, {"type": "text", "text": "So."}]
        turns += [{"role": "assistant", "content": blocks}, *HELLO]

    def ask(**edit):
        return served.raw.post(MESSAGES, messages=turns, max_tokens=1, context_management={"edits": [edit]})

    for keep, kept in ((None, 1), ({"type": "thinking_turns", "value": 2}, 2), ("all", 3)):
        assert ask(type="clear_thinking_20251015", keep=keep).status_code == 200
        assert re.findall(r"\((\w+)\)", prompts[-1]) == ["one", "two", "three"][-kept:]
    assert "clear_tool_uses_20250919" in ask(type="clear_tool_uses_20250919").json()["error"]["message"]


def test_neighbouring_messages_of_one_role_are_one_turn(served, prompts):
    served.anthropic.messages.create(model="base", max_tokens=1, messages=HELLO * 2)
    assert prompts[-1] == "|user ()Hello\nHello\n"


def test_a_forced_call_that_is_cut_in_its_reasoning_is_no_call(served):
    answer = served.raw.post(CHAT, messages=HELLO, tools=CHAT_TOOLS, tool_choice="required", max_tokens=1)
    message = answer.json()["choices"][0]["message"]
    assert (message["reasoning"], message.get("tool_calls")) == ("I will", None)


def test_vllms_fields_stand_where_it_has_them(served):
    client, ask = served.raw, {"messages": HELLO, "reasoning_effort": "none", "n": 2, "max_tokens": 3}
    ids = client.post("/tokenize", messages=HELLO, reasoning_effort="none").json()["tokens"]
    ask |= {"return_token_ids": True, "return_prompt_text": True, "prompt_logprobs": 0, "include_reasoning": False}
    whole = client.post(CHAT, **ask).json()
    head, *others = events(client.post(CHAT, **ask, stream=True).text)
    for each in (whole, head):
        assert (each["prompt_token_ids"], each["prompt_text"]) == (ids, "noneFalse|user ()Hello\n")
        assert [scores and int(*scores) for scores in each["prompt_logprobs"]] == [None, *ids[1:]]
    assert not any("prompt_" in json.dumps(each) for each in (*others, *whole["choices"]))
    assert [each["message"] for each in whole["choices"]] == [{"role": "assistant", "content": "Wait.<tool_"}] * 2
    assert whole["usage"]["completion_tokens_details"] == {"reasoning_tokens": 4}
    choices = client.complete(prompt=[[1], [2, 3]], return_token_ids=True, max_tokens=1).json()["choices"]
    assert [each["prompt_token_ids"] for each in choices] == [[1], [2, 3]]


def test_the_tokenizer_and_the_version_are_told(served):
    info = served.raw.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"], info["chat_template"]) == (tiny.END, None, TEMPLATE)
    assert served.raw.http.get("/version").json() == {"version": importlib.metadata.version("onefit")}


SHARED_DEFAULTS = {"n": 1, "stop": [], "stream": False, "stream_options": {"include_usage": None}, "user": None}
SHARED_DEFAULTS |= {
    "use_beam_search": False,
    "length_penalty": 1.0,
    "stop_token_ids": [],
    "bad_words": [],
    "echo": False,
}
SHARED_DEFAULTS |= {"spaces_between_special_tokens": True, "priority": 0, "routed_experts_prompt_start": 0}
SHARED_DEFAULTS |= {"return_token_offsets": False, "vllm_xargs": {}, "response_format": {"type": "text"}}
DEFAULTS = {
    "/v1/completions": SHARED_DEFAULTS | {"prompt": "\n", "best_of": 1, "suffix": "", "add_special_tokens": True},
    CHAT: SHARED_DEFAULTS
    | {"messages": HELLO, "logprobs": False, "top_logprobs": 0, "tools": [], "tool_choice": "none", "store": False}
    | {"include_reasoning": True, "add_special_tokens": False, "return_mm_kwargs": True, "verbosity": "medium"}
    | {"modalities": ["text"], "function_call": "none", "service_tier": "auto", "reasoning_effort": "medium"},
    RESPONSES: {"input": "Hello", "store": True, "background": False, "truncation": "disabled", "top_logprobs": 0}
    | {"text": {"format": {"type": "text"}, "verbosity": "medium"}, "reasoning": {"effort": None, "summary": None}}
    | {"include": [], "tools": [], "tool_choice": "auto", "previous_response_id": None, "metadata": {}},
    MESSAGES: {"messages": HELLO, "system": "", "stop_sequences": [], "tools": [], "tool_choice": {"type": "auto"}}
    | {"thinking": {"type": "disabled"}, "service_tier": "auto", "output_config": {}, "metadata": {"user_id": None}},
}


@pytest.mark.parametrize("path", DEFAULTS)
def test_no_field_is_refused_at_its_default(path, served):
    answer = served.raw.post(path, **DEFAULTS[path])
    assert answer.status_code == 200, answer.text


def test_bad_responses_requests_name_their_field(served):
    for fields, words in (
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "stores nothing"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]"),
        ({"input": [{"type": ["function_call"]}]}, "input[0]"),
        ({"input": "a" * 600}, "maximum context length"),
        ({"input": HELLO * 30_000}, "65,536 JSON values"),
        ({"tools": [{"filters": {}, "type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "function", "name": "add"}}, "one of the request's tools"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "type"),
        ({"reasoning": {"effort": "huge"}}, "effort"),
        ({"max_output_tokens": 0}, "max_tokens"),
        ({"temperature": "hot"}, "a number"),
        ({"background": True}, "not supported"),
    ):
        error = served.raw.post(RESPONSES, **{"input": "Hello"} | fields).json()["error"]
        assert (error["code"], error["param"], words in error["message"]) == (400, *fields, True), error


def test_messages_has_anthropics_errors_and_the_same_limits(served):
    for fields, words in (
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"messages": [{"role": "tool", "content": "3"}]}, "role"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, "maximum context length"),
        ({"messages": HELLO * 30_000}, "65,536 JSON values"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"stop_sequences": ["a"] * 33}, "32 strings"),
        ({"colour": 1}, "colour"),
    ):
        answer = served.raw.post(MESSAGES, **{"messages": HELLO} | fields)
        assert (answer.status_code, answer.json()["type"]) == (400, "error")
        assert words in answer.json()["error"]["message"]
    for client, model, kind, name in (
        (served.anthropic, "other", anthropic.NotFoundError, "not_found_error"),
        (served.anthropic.with_options(api_key="guess"), "base", anthropic.AuthenticationError, "authentication_error"),
    ):
        with pytest.raises(kind) as caught:
            client.messages.count_tokens(model=model, messages=HELLO)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", name)


def test_the_key_guards_the_new_routes(served):
    with httpx.Client(base_url=served.raw.url, headers={"x-api-key": "secre"}, trust_env=False) as stranger:
        answers = [stranger.get(path) for path in ("/version", "/tokenizer_info")]
        answers += [stranger.post(path, json={}) for path in (RESPONSES, f"{RESPONSES}/input_tokens", MESSAGES)]
    assert {each.status_code for each in answers} == {401}


def test_a_failure_within_a_stream_has_each_apis_form(served, monkeypatch):
    def fail_later(count, limit):
        if count > 1:
            raise onefit.OnefitError("No more.")

    monkeypatch.setattr(async_client, "check_new_tokens", fail_later)
    last = list(served.openai.responses.create(model="base", input="Hello", stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "No more.")
    with pytest.raises(anthropic.APIStatusError, match="No more"):
        list(served.anthropic.messages.create(model="base", messages=HELLO, max_tokens=9, stream=True))


def test_generate_answers_a_batch_file(folder, device, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    requests = [("/v1/completions", {"prompt": "@", "max_tokens": 4 - index % 4}) for index in range(12)]
    requests += [(CHAT, {"messages": HELLO, "tools": CHAT_TOOLS, "model": "base"}), (CHAT, {"messages": HELLO, "n": 0})]
    requests += [(RESPONSES, {"input": "Hello", "stream": True}), (MESSAGES, {"messages": HELLO, "max_tokens": 1})]
    lines = [
        json.dumps({"custom_id": str(index), "method": "POST", "url": url, "body": body})
        for index, (url, body) in enumerate(requests)
    ]

    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        model = ["--model", str(folder), "--device", device, "--max_num_seqs", "2", "--served_model_name", "base"]
        return main(["generate", *model, "--input_file", "in.jsonl", *flags])

    assert run(lines, "--output_file", "out.jsonl", "--reasoning_parser", "qwen3") == 0
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [each["custom_id"] for each in results] == list(map(str, range(16)))
    assert [each["response"]["status_code"] for each in results] == [200] * 13 + [400, 400, 200]
    assert [index for index, each in enumerate(results) if each["error"]] == [13, 14]
    bodies = [each["response"]["body"] for each in results]
    assert [each["choices"][0]["text"] for each in bodies[:12]] == [
        "".join(ANSWERING[: 4 - index % 4]) for index in range(12)
    ]
    assert bodies[12]["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "add"
    assert bodies[15]["content"][0]["thinking"] == "I will"

    for bad, flags, words in (
        ([lines[0], lines[0]], [], "line 2: an earlier request"),
        ([lines[0].replace("completions", "embeddings")], [], "line 1: url"),
        (['{"prompt": "a"}'], [], "line 1: a request must be"),
        (lines, ["--temperature", "0"], "--temperature has no effect"),
        (lines, ["--output_file", "in.jsonl"], "is the input file"),
    ):
        assert (run(bad, *flags), words in capsys.readouterr().err) == (2, True)
