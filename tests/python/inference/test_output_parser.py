"""One output parser, for rollouts and for the server."""

import itertools
import json
from types import SimpleNamespace

import pytest
import tiny
import transformers
from serving import HELLO, events, streamed_calls, streamed_text
from tokenizers import Tokenizer, decoders, models
from trl.chat_template_utils import glm4moe_template, llama3_template, qwen3_5_template, qwen3_template

from onefit import SamplingParams
from onefit.data.chat import Template
from onefit.inference.output_parser import OutputFormat, OutputParser
from onefit.inference.response_template import ReplyFormat
from onefit.server.tool_calls import cut_call
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.tools import ToolExecutor, describe_tools

NOW, ADD = {"name": "now", "arguments": {}}, {"name": "add", "arguments": {"a": 1, "b": "}<"}}
CHAT = "/v1/chat/completions"


def now():
    """Tells the time."""


def add(a: int, b: str):
    """Adds.

    Args:
        a: A number.
        b: A word.
    """


TOOLS = describe_tools([now, add])


def tagged(call):
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def bare(call):
    return json.dumps({"name": call["name"], "parameters": call["arguments"]})


def output_format(template=None, **options):
    tools = {each["function"]["name"]: each["function"] for each in TOOLS}
    return OutputFormat(ReplyFormat.find("", template), {}, **{"tools": tools} | options)


def take_apart(form, pieces):
    reader = OutputParser(form)
    parts = [part for index, piece in enumerate(pieces, 1) for part in reader.add(piece, last=index == len(pieces))]
    reasoning, content, calls = (
        [value for kind, value in parts if kind == each] for each in ("reasoning_content", "content", "tool_calls")
    )
    return "".join(reasoning), "".join(content), calls


XML_ADD = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n}<\n</parameter>\n</function>\n"
QUOTING = {"name": "add", "arguments": {"a": 1, "b": f"Write {tagged(NOW)} or </tool_call> ."}}
BROKEN = tagged(ADD).replace("1", "one")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" Plain <tool text \n", {}, ("", " Plain <tool text \n", [])),
        ('<tool_call>{"name": "now"}</tool_call>', {}, ("", "", [NOW])),
        (f"Let me see.\n{tagged(NOW)}\n{tagged(ADD)}\n", {}, ("", "Let me see.", [NOW, ADD])),
        (f"One {tagged(NOW)} two", {}, ("", "One two", [NOW])),
        (tagged(NOW) + tagged(ADD)[:30], {}, ("", tagged(ADD)[:30], [NOW])),
        (tagged(NOW)[:-5], {}, ("", tagged(NOW)[:-5], [])),
        (f"So {BROKEN}{tagged(NOW)}", {}, ("", f"So {BROKEN}", [NOW])),
        (tagged(QUOTING) + tagged(NOW), {}, ("", "", [QUOTING, NOW])),
        (tagged(QUOTING)[:-20], {}, ("", tagged(QUOTING)[:-20], [])),
        ('<tool_call>{"name": "now}</tool_call>', {}, ("", '<tool_call>{"name": "now}</tool_call>', [])),
        ("<tool_call>[1]</tool_call> so", {}, ("", "<tool_call>[1]</tool_call> so", [])),
        ("<tool_call></tool_call>", {}, ("", "<tool_call></tool_call>", [])),
        (f" {bare(NOW)}; {bare(ADD)}", {}, ("", "", [NOW, ADD])),
        (f"<|python_tag|>{bare(ADD)} Done.", {}, ("", "Done.", [ADD])),
        (bare(NOW | {"name": "other"}), {}, ("", "", [NOW | {"name": "other"}])),
        (bare(ADD)[:20], {}, ("", bare(ADD)[:20], [])),
        (' {"name": "Ada"}', {}, ("", ' {"name": "Ada"}', [])),
        (f'{{"plan": 1}}\n{tagged(NOW)}', {}, ("", '{"plan": 1}', [NOW])),
        (bare(QUOTING), {}, ("", "", [QUOTING])),
        (f"As in {bare(NOW)}", {}, ("", f"As in {bare(NOW)}", [])),
        ('{"parameters": {}, "name": "add"}', {"strict": True}, ("", '{"parameters": {}, "name": "add"}', [])),
        (f"Well.[TOOL_CALLS] {json.dumps([NOW, ADD])}", {}, ("", "Well.", [NOW, ADD])),
        ('[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]add[ARGS]{"a": 1, "b": "}<"}', {}, ("", "", [NOW, ADD])),
        ("[TOOL_CALLS] [{", {}, ("", "[TOOL_CALLS] [{", [])),
        (tagged(NOW), {"tools": {}}, ("", tagged(NOW), [])),
        ("\n<think>\nOne </th two.\n</think>\n\nThree.", {}, ("One </th two.", "Three.", [])),
        (f"<think></think>\n{bare(NOW)}", {}, ("", "", [NOW])),
        (f"Hm {tagged(ADD)}</think>{tagged(NOW)}", {"prompt": "Go<think>\n"}, (f"Hm {tagged(ADD)}", "", [NOW])),
        (" No.", {"prompt": "What is <think>?"}, ("", " No.", [])),
        ("Say <think>a</think>", {}, ("", "Say <think>a</think>", [])),
        ("<think>Cut sh", {}, ("Cut sh", "", [])),
        ("<thin", {}, ("", "<thin", [])),
        ("<think>a</think>b", {"reasons": False}, ("", "<think>a</think>b", [])),
        # A tokenizer's own format.
        (" 42", {"template": qwen3_template, "prompt": "<|im_start|>assistant\nIt is"}, ("", " 42", [])),
        ("Hi", {"template": qwen3_template, "prompt": "Open a <tool_call> tag."}, ("", "Hi", [])),
        (f"<think>a</think>\nb{tagged(ADD)}<|im_end|>", {"template": qwen3_template}, ("a", "b", [ADD])),
        (f"{bare(ADD)}<|eot_id|>", {"template": llama3_template}, ("", "", [ADD])),
        (f"{XML_ADD}</tool_call>", {"template": qwen3_5_template}, ("", "", [ADD])),
    ],
)
def test_every_split_gives_the_same_reply(text, options, expected):
    form = output_format(**options)
    assert take_apart(form, [*text, ""]) == expected
    for first, length in itertools.product(range(len(text) + 1), (0, 3, 11, 30)):
        assert take_apart(form, [text[:first], text[first : first + length], text[first + length :]]) == expected


def streamed(form, pieces):
    """The content, and each call's name and arguments as text."""
    reader, content, calls = OutputParser(form, streams_calls=True), "", []
    for index, piece in enumerate(pieces, 1):
        for kind, value in reader.add(piece, last=index == len(pieces)):
            if kind == "content":
                content += value
            elif kind == "call_name":
                calls.append((value, ""))
            elif kind == "call_arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + value)
            elif kind == "tool_calls":
                calls.append((value["name"], "whole"))
    return content, calls


def written(call):
    return call["name"], json.dumps(call["arguments"])


@pytest.mark.parametrize(
    ("text", "template", "content", "calls"),
    [
        (f"One {tagged(ADD)}\n{tagged(NOW)} two", None, "One two", [written(ADD), written(NOW)]),
        (tagged(QUOTING) + tagged(NOW), None, "", [written(QUOTING), written(NOW)]),
        (f"{bare(ADD)}; {bare(NOW)} Done.", None, "Done.", [written(ADD), written(NOW)]),
        (f'[TOOL_CALLS][{json.dumps(ADD)}, {{"name": "now"}}]', None, "", [written(ADD), ("now", "whole")]),
        (f"<think>a</think>{tagged(ADD)}<|im_end|>", qwen3_template, "", [written(ADD)]),
        (f"{XML_ADD}</tool_call>", qwen3_5_template, "", [written(ADD)]),
        # These come whole.
        (tagged(NOW | {"name": "other"}), None, "", [("other", "whole")]),
        (f"[TOOL_CALLS]add[ARGS]{json.dumps(NOW)}", None, "", [("add", "whole")]),
        # What has been sent stays a call, and what has not is content.
        (tagged(ADD)[:48], None, "", [("add", '{"a": 1')]),
        (BROKEN, None, "", [("add", '{"a": one, "b": "}<"}')]),
        (tagged(ADD)[:30], None, tagged(ADD)[:30], []),
        (json.dumps(NOW | {"name": "Ada"}), None, json.dumps(NOW | {"name": "Ada"}), []),
    ],
)
def test_every_split_streams_the_same_calls(text, template, content, calls):
    form = output_format(template)
    for pieces in ([*text, ""], *([text[:first], text[first:]] for first in range(len(text)))):
        assert streamed(form, pieces) == (content, calls)


def scripted(folder, pieces, specials=(), **settings):
    """A model that answers a line break with these tokens."""
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(specials), special_tokens=True)
    tokenizer.add_tokens([each for each in pieces if each not in specials])
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tiny.make_scripted_model(folder, tokenizer, ["Ċ", *pieces, tiny.END])


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [each | {"arguments": json.loads(each["arguments"])} for each in functions]


@pytest.mark.parametrize(
    ("pieces", "specials", "template", "expected"),
    [
        (["[TOOL_CALLS]", json.dumps([NOW, ADD])], ["[TOOL_CALLS]"], None, [NOW, ADD]),
        (["<tool_call>", json.dumps(ADD), "</tool_call>"], ["<tool_call>", "</tool_call>"], None, [ADD]),
        (["<|python_tag|>", bare(NOW), f"; {bare(ADD)}"], ["<|python_tag|>"], None, [NOW, ADD]),
        ([tagged(ADD | {"arguments": json.dumps(ADD["arguments"])})], [], None, [ADD]),
        ([XML_ADD, "</tool_call>"], [], qwen3_5_template, [ADD]),
    ],
)
def test_a_call_is_a_call_in_a_rollout_and_in_the_server(
    pieces, specials, template, expected, make_llm, serve, tmp_path
):
    llm = make_llm(scripted(tmp_path, pieces, specials, response_template=template), max_model_len=512)
    tokenizer, client = llm.get_tokenizer(), serve(llm)
    ask = {"messages": HELLO, "tools": TOOLS, "temperature": 0, "return_token_ids": True}
    (choice,) = client.post(CHAT, **ask).json()["choices"]
    assert (calls_of(choice["message"]), choice["message"]["content"]) == (expected, None)
    assert choice["finish_reason"] == "tool_calls"
    streamed = streamed_calls(client.post(CHAT, **ask, stream=True).text)
    assert calls_of({"tool_calls": [{"function": each} for each in streamed]}) == expected

    rollout = SimpleNamespace(index=0, tokens=choice["token_ids"], turn_starts=[0])
    (message,) = ToolExecutor({"": [now, add]}, Template(tokenizer), AsyncRunner()).messages(rollout)
    assert ([call["function"] for call in message["tool_calls"]], message["content"]) == (expected, "")


def test_special_tags_around_what_is_no_call_are_skipped_like_other_special_tokens(make_llm, serve, tmp_path):
    tags = ["<tool_call>", "</tool_call>"]
    client = serve(make_llm(scripted(tmp_path, [tags[0], "oh", tags[1]], tags), max_model_len=512))
    for skip, content in ((True, "oh"), (False, "<tool_call>oh</tool_call>")):
        answer = client.post(CHAT, messages=HELLO, tools=TOOLS, temperature=0, skip_special_tokens=skip)
        assert answer.json()["choices"][0]["message"] == {"role": "assistant", "content": content}


def test_the_servers_own_message_can_be_sent_back(make_llm, serve, tmp_path):
    template = tmp_path / "strict.jinja"
    template.write_text(
        "{{ tools | map(attribute='function.name') | join }}{% for message in messages %}"
        "{% for id in (message.tool_calls or []) | map(attribute='id') | list + [message.tool_call_id or 'x' * 9] %}"
        "{% if id | length != 9 or not id.isalnum() %}{{ raise_exception('Nine letters or digits.') }}{% endif %}"
        "{% endfor %}({{ message.reasoning_content }}){{ message.content }}{{ message.tool_calls | tojson if "
        "message.tool_calls }}{% endfor %}{{ '\\n' }}"
    )
    llm = make_llm(scripted(tmp_path, ["<think>Hm.", f"</think>{tagged(NOW)}"]), max_model_len=512)
    client = serve(llm, chat_template=str(template), reasoning_parser="qwen3")
    message = client.post(CHAT, messages=HELLO, tools=TOOLS, temperature=0).json()["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "noon"}
    for sent in (message, {name: value for name, value in message.items() if name != "reasoning_content"}):
        conversation = {"messages": [*HELLO, sent, result], "tools": TOOLS}
        assert client.post(CHAT, **conversation).status_code == 200
        assert "(Hm.)" in llm.get_tokenizer().decode(client.post("/tokenize", **conversation).json()["tokens"])


def test_a_forced_call_that_is_cut_short_is_a_cut_call(make_llm, serve, tmp_path):
    pieces = ['{"name": "add", ', '"arguments": {"a": 1', ', "b": "x"}}']
    client = serve(make_llm(scripted(tmp_path, pieces), max_model_len=512))
    named = {"type": "function", "function": {"name": "add"}}
    for forced, max_tokens, arguments, reason in (
        (named, 1, "", "length"),
        (named, 2, '{"a": 1', "length"),
        ("required", 2, '{"a": 1', "length"),
        ("required", 9, '{"a": 1, "b": "x"}', "tool_calls"),
    ):
        ask = {"messages": HELLO, "tools": TOOLS, "temperature": 0, "tool_choice": forced, "max_tokens": max_tokens}
        (choice,) = client.post(CHAT, **ask).json()["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (call["function"], choice["finish_reason"]) == ({"name": "add", "arguments": arguments}, reason)
        assert choice["message"]["content"] is None
        stream = client.post(CHAT, **ask, stream=True).text
        assert streamed_calls(stream) == [call["function"]]
        assert events(stream)[-1]["choices"][0]["finish_reason"] == reason


def test_a_forced_call_whose_number_overflows_has_its_arguments_as_written():
    call = cut_call('{"name": "add", "arguments": {"a": 1e999}}', ["add"], None)
    assert call == {"name": "add", "arguments": '{"a": 1e999}'}


TIDE = {"type": "object", "properties": {"tide": {"enum": ["high", "low"]}}, "required": ["tide"]}
TIDE |= {"additionalProperties": False}
WRONG = ' {"moon": 1}'


def tide_tool(strict):
    return [{"type": "function", "function": {"name": "tide", "parameters": TIDE, "strict": strict}}]


@pytest.mark.parametrize(
    ("pieces", "specials"),
    [
        (["So <tool_", 'call>\n{"name": "tide", "arguments":', WRONG, "}\n</tool_call>."], []),
        (
            ["<tool_call>", '{"name": "tide", "arguments":', WRONG, "}\n", "</tool_call>"],
            ["<tool_call>", "</tool_call>"],
        ),
        (["<think>", "Hm.", "</think>", '\n{"name": "tide", "parameters":', WRONG, "} "], []),
        (["[TOOL_CALLS]", '[{"name": "tide", "arguments":', WRONG, "}]"], ["[TOOL_CALLS]"]),
        (["[TOOL_CALLS]", "tide", "[ARGS]", WRONG], ["[TOOL_CALLS]", "[ARGS]"]),
    ],
)
def test_a_strict_tool_keeps_its_schema_where_the_model_would_not(pieces, specials, make_llm, serve, tmp_path):
    client = serve(make_llm(scripted(tmp_path, pieces, specials), max_model_len=512), reasoning_parser="qwen3")
    # Off its script the model samples evenly, but for these: no space, and an early end.
    bias = dict.fromkeys((9, 10, 13, 32), -10) | {tiny.END_ID: 10}
    ask = {"messages": HELLO, "n": 4, "seed": 0, "max_tokens": 80, "logit_bias": bias}
    for strict, allowed in ((False, [{"moon": 1}]), (True, [{"tide": "high"}, {"tide": "low"}])):
        choices = client.post(CHAT, **ask, tools=tide_tool(strict)).json()["choices"]
        assert all(len(calls_of(each["message"])) == 1 for each in choices), choices
        assert all(calls_of(each["message"])[0]["arguments"] in allowed for each in choices)


@pytest.mark.parametrize("pieces", [["<think>", "Hm.", "</think>", "No <tool", " today."], ['{"name": ', '"Ada"}']])
def test_a_strict_tool_leaves_other_answers_alone(pieces, make_llm, serve, tmp_path):
    client = serve(make_llm(scripted(tmp_path, pieces), max_model_len=512), reasoning_parser="qwen3")
    free, bound = (
        client.post(CHAT, messages=HELLO, temperature=0, tools=tide_tool(strict)).json()["choices"][0]
        for strict in (False, True)
    )
    assert free == bound
    assert "".join(pieces).endswith(bound["message"]["content"]) and bound["message"]["content"]


def test_an_agents_128_tools_may_be_strict_or_forced(make_llm, serve, tmp_path):
    template = tmp_path / "names.jinja"
    template.write_text("{{ tools | length if tools }}{{ '\\n' }}")
    described = TIDE | {"description": "When the water is to be measured. " * 40}
    tools = [
        {"type": "function", "function": {"name": f"harbour_{index}__tide", "parameters": described, "strict": True}}
        for index in range(128)
    ]
    script = ['{"name": "harbour_12__tide", "arguments":', WRONG, "} "]
    client = serve(make_llm(scripted(tmp_path, script), max_model_len=512), chat_template=str(template))
    bias = dict.fromkeys((9, 10, 13, 32), -10) | {tiny.END_ID: 10}
    for choice in ("auto", "required"):
        answer = client.post(CHAT, messages=HELLO, tools=tools, tool_choice=choice, seed=0, logit_bias=bias).json()
        (call,) = calls_of(answer["choices"][0]["message"])
        assert call["name"] == "harbour_12__tide"
        assert call["arguments"] in ({"tide": "high"}, {"tide": "low"})


def test_a_schema_that_cannot_be_kept_is_blamed_on_tools(make_llm, serve, tiny_model):
    client = serve(make_llm(tiny_model(), max_model_len=512))
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    for strict, choice in ((True, "auto"), (False, "required")):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        message = client.post(CHAT, messages=HELLO, tools=tools, tool_choice=choice).json()["error"]["message"]
        assert message.startswith("Simplify the schemas of tools") and "uniqueItems" in message
    assert client.post(CHAT, messages=HELLO, tools=tools, max_tokens=1).status_code == 200


def test_a_strict_tool_is_refused_in_a_format_that_cannot_be_constrained(make_llm, serve, tmp_path):
    client = serve(make_llm(scripted(tmp_path, ["Hi"], response_template=glm4moe_template), max_model_len=512))
    error = client.post(CHAT, messages=HELLO, tools=tide_tool(True)).json()["error"]
    assert (error["code"], error["param"], "Leave strict out" in error["message"]) == (400, "tools", True)


@pytest.mark.parametrize(
    ("prompt", "script", "text"),
    [
        ("é".encode()[:1], ["©", "!"], "é!"),  # The byte 0xA9 ends the character.
        ("é".encode()[:1], ["!"], "!"),
        ("a🌊".encode()[:3], ["Į", "Ĭ", "!"], "🌊!"),
        ("a🌊".encode()[:3], ["Į", "!"], "!"),
    ],
)
def test_a_prompt_that_ends_inside_a_character_gives_one_text(prompt, script, text, make_llm, serve, tmp_path):
    tokenizer, ids = tiny.make_tokenizer(), list(prompt)
    llm = make_llm(
        tiny.make_scripted_model(tmp_path, tokenizer, [tokenizer.convert_ids_to_tokens(ids[-1]), *script, tiny.END])
    )
    client = serve(llm)
    assert llm.generate(ids, SamplingParams(temperature=0))[0].outputs[0].text == text
    assert client.complete(prompt=ids, temperature=0).json()["choices"][0]["text"] == text
    assert streamed_text(client.complete(prompt=ids, temperature=0, stream=True).text) == text


def test_the_space_that_sentencepiece_puts_before_a_text_is_dropped_by_both(make_llm, serve, tmp_path):
    backend = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "▁Hello": 2, "▁world": 3}, []))
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([f"<{index}>" for index in range(tiny.VOCAB - 4)])
    llm = make_llm(tiny.make_scripted_model(tmp_path, tokenizer, ["<s>", "▁Hello", "▁world", "</s>"]))
    client = serve(llm)
    for prompt, text in (([0], "Hello world"), ([0, 2], " world")):
        assert llm.generate(prompt, SamplingParams(temperature=0))[0].outputs[0].text == text
        assert client.complete(prompt=prompt, temperature=0).json()["choices"][0]["text"] == text
