"""Stop strings, reasoning and tool calls: the same answer wherever the tokens cut it."""

import itertools
import json

import pytest
import tiny
from serving import HELLO, streamed_text

from onefit.server.text import ReplyStream

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "add")]
NOW, ADD = {"name": "now", "arguments": {}}, {"name": "add", "arguments": {"a": 1, "b": "}<"}}


def tagged(call):
    return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


def bare(call):
    return json.dumps({"name": call["name"], "parameters": call["arguments"]})


def take_apart(pieces, **options):
    stream = ReplyStream(**{"reasons": True, "is_thinking": False, "tools": ["now", "add"]} | options)
    parts = [part for index, piece in enumerate(pieces, 1) for part in stream.add(piece, last=index == len(pieces))]
    reasoning, content, calls = (
        [value for kind, value in parts if kind == each] for each in ("reasoning", "content", "call")
    )
    return "".join(reasoning), "".join(content), calls


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" Plain <tool text \n", {}, ("", " Plain <tool text \n", [])),
        ('<tool_call>{"name": "now"}</tool_call>', {}, ("", "", [NOW])),
        (f"Let me see.\n{tagged(NOW)}\n{tagged(ADD)}\n", {}, ("", "Let me see.", [NOW, ADD])),
        (tagged(NOW) + tagged(ADD)[:30], {}, ("", tagged(ADD)[:30], [NOW])),
        ("<tool_call>[1]</tool_call> so", {}, ("", "<tool_call>[1]</tool_call> so", [])),
        (f" {bare(NOW)}; {bare(ADD)}", {}, ("", "", [NOW, ADD])),
        (bare(ADD)[:20], {}, ("", bare(ADD)[:20], [])),
        ('{"name": "Ada"}', {}, ("", '{"name": "Ada"}', [])),
        (tagged(NOW), {"tools": []}, ("", tagged(NOW), [])),
        ("\n<think>\nOne </th two.\n</think>\n\nThree.", {}, ("One </th two.", "Three.", [])),
        (f"<think></think>\n{bare(NOW)}", {}, ("", "", [NOW])),
        (f"Hm {tagged(ADD)}</think>{tagged(NOW)}", {"is_thinking": True}, (f"Hm {tagged(ADD)}", "", [NOW])),
        ("<think>Cut sh", {}, ("Cut sh", "", [])),
        ("<thin", {}, ("", "<thin", [])),
        ("<think>a</think>b", {"reasons": False}, ("", "<think>a</think>b", [])),
    ],
)
def test_every_split_gives_the_same_reply(text, options, expected):
    assert take_apart([*text, ""], **options) == expected
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        assert take_apart([text[:first], text[first:second], text[second:]], **options) == expected


@pytest.fixture
def saying(serve, make_llm, tmp_path):
    """A server whose model answers a line break with these tokens."""

    def start(pieces, **options):
        tokenizer = tiny.make_tokenizer()
        tokenizer.add_tokens(pieces)
        return serve(make_llm(tiny.make_scripted_model(tmp_path, tokenizer, ["Ċ", *pieces, tiny.END])), **options)

    return start


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "two"}, "one ", "stop"),
        ({"stop": "two", "include_stop_str_in_output": True}, "one two", "stop"),
        ({"stop": "threes", "max_tokens": 4}, "one two three", "length"),
        ({"stop": ["one", "ee"], "min_tokens": 2}, "one two thr", "stop"),
        ({"skip_special_tokens": False, "ignore_eos": True, "max_tokens": 5}, f"one two three{tiny.END}", "length"),
    ],
)
def test_a_stop_string_across_tokens(options, text, reason, saying):
    client, ask = saying(["one", " t", "wo th", "ree"]), {"prompt": "\n", "temperature": 0, **options}
    (choice,) = client.complete(**ask).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, reason)
    assert streamed_text(client.complete(**ask, stream=True).text) == text


def test_reasoning_and_calls_reach_the_official_client(saying):
    pieces = ["<think>Hm.</th", "ink><tool_", 'call>{"name": "now"}</tool_call>\n<tool_call>{"name": "add", "argum']
    api = saying([*pieces, 'ents": {"a": 1}}</tool_call>'], reasoning_parser="qwen3").api

    def ask(**options):
        options |= {"model": "base", "messages": HELLO, "tools": TOOLS, "temperature": 0}
        (whole,) = api.chat.completions.create(**options).choices
        parts = [chunk.choices[0] for chunk in api.chat.completions.create(**options, stream=True)]
        calls = [(call.function.name, call.function.arguments) for call in whole.message.tool_calls or []]
        streamed = [call for part in parts for call in part.delta.tool_calls or []]
        assert [(call.index, (call.function.name, call.function.arguments)) for call in streamed] == list(
            enumerate(calls)
        )
        assert "".join(part.delta.content or "" for part in parts) == (whole.message.content or "")
        assert "".join(getattr(part.delta, "reasoning", "") for part in parts) == whole.message.reasoning == "Hm."
        assert parts[-1].finish_reason == whole.finish_reason
        return calls, whole.finish_reason

    assert ask() == ([("now", "{}"), ("add", '{"a": 1}')], "tool_calls")
    assert ask(max_tokens=3) == ([("now", "{}")], "length")
    assert ask(parallel_tool_calls=False) == ([("now", "{}")], "tool_calls")
    assert ask(tool_choice="none") == ([], "stop")
