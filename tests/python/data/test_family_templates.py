"""SFT's text and labels under the templates of Qwen3.5 and later, Gemma 4, LFM2, Ministral 3, OLMo 3 and Granite."""

import pytest
from chat_formats import calling, tokenizer_of
from messages import assistant, tool, user
from test_chat_templates import APART, INLINE, LOSSES, TURNS
from test_data import encode, labelled_text

from onefit.data.chat import Template, read_messages

QWEN = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"]
GEMMA = ["gemma4", "gemma4_v3", "gemma4_v4", "gemma4_v5"]
AGENT = [
    user("Go."),
    calling(("weather", {"city": "Oslo"}), ("time", {}), content="Wait."),
    {"role": "tool", "content": "17"},
    {"role": "tool", "content": "noon"},
    assistant("Mild."),
    user("More"),
    assistant("No"),
]
THINKING_AGENT = [
    turn | {"reasoning_content": f"R{index}"} if index in (1, 4, 6) else turn for index, turn in enumerate(AGENT)
]
TOOLS = [tool("weather", "city"), tool("time", "zone")]
for each in TOOLS:
    each["function"]["description"] = "Tells."


def trained(name, messages, **options):
    tokenizer = tokenizer_of(name)
    [row] = encode([{"messages": messages, "tools": TOOLS}], tokenizer, **options)
    return labelled_text(tokenizer, row.labels)


def tagged_row(name, messages):
    """As TRL's trainer prepares it for `assistant_only_loss`."""
    whole = tokenizer_of(name).apply_chat_template(messages, tools=TOOLS, return_assistant_tokens_mask=True)
    ids = whole["input_ids"]
    return ids, [token if kept else -100 for token, kept in zip(ids, whole["assistant_masks"], strict=True)]


@pytest.mark.parametrize(
    ("name", "tagged"), [*((each, f"{each}_training") for each in (*QWEN, "lfm2_v2")), ("lfm2_2_5",) * 2]
)
def test_tokens_and_labels_are_trls(name, tagged):
    tokenizer = tokenizer_of(name)
    for messages in (TURNS, AGENT, *([APART, THINKING_AGENT] if name in QWEN else [])):
        row = {"messages": messages, "tools": TOOLS}
        assert encode([row], tokenizer, assistant_only=True) == [tagged_row(tagged, messages)]
    for messages in (TURNS, AGENT):
        [row] = encode([{"messages": messages, "tools": TOOLS}], tokenizer)
        assert row.input_ids == tokenizer.apply_chat_template(messages, tools=TOOLS)["input_ids"]


@pytest.mark.parametrize("name", QWEN)
def test_a_think_block_in_the_content_is_the_reasoning(name):
    for options in LOSSES:
        assert trained(name, INLINE, **options) == trained(name, APART, **options)


GEMMA_CALLS = (
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:time{}<tool_call|><|tool_response>'
)
LFM_CALLS = "Wait.<|tool_call_start|>[weather(city='Oslo'), time()]<|tool_call_end|><|im_end|>\n"
MISTRAL_CALLS = 'Wait.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]time[ARGS]{}</s>'
OLMO_CALLS = 'Wait.<function_calls>weather(city="Oslo")\ntime()</function_calls><|im_end|>\n'
GRANITE_CALLS = (
    'Wait.<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "time", "arguments": {}}]'
)


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        *((each, [f"Wait.{GEMMA_CALLS}", "Mild.<turn|>\n", "No<turn|>\n"]) for each in GEMMA),
        ("lfm2", [LFM_CALLS, "Mild.<|im_end|>\n", "No<|im_end|>\n"]),
        ("ministral3", [MISTRAL_CALLS, "Mild.</s>", "No</s>"]),
        ("olmo3", [OLMO_CALLS, "Mild.<|im_end|>\n", "No<|endoftext|>"]),
        ("olmo3_think", [OLMO_CALLS, "Mild.<|im_end|>\n", "No<|endoftext|>"]),
        ("granite3", [f"{each}<|end_of_text|>\n" for each in (GRANITE_CALLS, "Mild.", "No")]),
    ],
)
def test_the_labels_are_what_the_model_would_write(name, replies):
    assert trained(name, AGENT, assistant_only=True) == replies


@pytest.mark.parametrize(
    ("name", "block"),
    [
        *((each, "<|channel>thought\n{}\n<channel|>") for each in GEMMA),
        *((each, "<think>\n{}\n</think>\n\n") for each in ("qwen3_5_think", "qwen3_8", "olmo3_think")),
        *((each, "<think>{}</think>") for each in ("lfm2_2_5", "lfm2_2_5_v2")),
        ("ministral3", "[THINK]{}[/THINK]"),
        ("granite3", "<think>{}</think><response>"),
    ],
)
def test_the_reasoning_of_every_reply_is_trained_in_the_familys_tags(name, block):
    starts = [block.format(f"R{index}") + AGENT[index]["content"] for index in (1, 4, 6)]
    replies = trained(name, THINKING_AGENT, assistant_only=True)
    assert [reply[: len(start)] for reply, start in zip(replies, starts, strict=True)] == starts
    [text] = trained(name, THINKING_AGENT)
    assert all(reply in text for reply in replies)


@pytest.mark.parametrize("name", GEMMA)
def test_gemmas_turn_goes_on_after_its_results_each_under_its_tools_name(name):
    prompt = Template(tokenizer_of(name)).prompt(read_messages("messages", AGENT[:4]))
    results = 'response:weather{value:<|"|>17<|"|>}<tool_response|><|tool_response>response:time{value:<|"|>noon<|"|>}'
    assert prompt.endswith(f"<|turn>model\nWait.{GEMMA_CALLS}{results}<tool_response|>")


def test_the_empty_thought_of_the_large_gemmas_generation_prompt_changes_no_label():
    tokenizer, header = tokenizer_of("gemma4_v5"), "{{- '<|turn>model\\n' -}}"
    assert header in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(header, header + "{{ '<|channel>thought\\n<channel|>' }}")
    for row in ({"messages": TURNS[:2]}, {"prompt": TURNS[:1], "completion": TURNS[1:2]}):
        [encoded] = encode([row], tokenizer, assistant_only=True)
        assert labelled_text(tokenizer, encoded.labels) == ["Two<turn|>\n"]


def test_mistrals_thinking_parts_are_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    assert trained("ministral3", [user("Go."), assistant(parts)], assistant_only=True) == ["[THINK]Hm.[/THINK]Yes.</s>"]
