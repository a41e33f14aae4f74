"""Conversations under the real chat templates that TRL ships: TRL's tokens and labels, and nothing lost."""

import pytest
import tiny
from chat_formats import FOLDER
from messages import assistant, tool, tool_chat, user
from test_data import encode, labelled_text

from onefit import OnefitError
from onefit.data.chat import Template, read_messages
from onefit.data.preference import PairEncoder
from onefit.data.prompts import Prompts
from onefit.data.records import read_records

CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA = ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
GEMMA = ["<eos>", "<start_of_turn>", "<end_of_turn>"]
PHI = ["<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
R1 = [f"<\uff5c{name}\uff5c>" for name in ("end\u2581of\u2581sentence", "User", "Assistant")]
# Those of the supported families, with the end token first.
TOKENS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_instruct_2507"), CHATML[::-1]),
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), LLAMA),
    **dict.fromkeys(("gemma", "gemma3"), GEMMA),
    **dict.fromkeys(("phi3", "phi3_5"), PHI),
    "deepseek_r1_distill": R1,
}
TAGGED = [name for name in TOKENS if (FOLDER / f"{name}_training.jinja").exists()]
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "llama3_1", "llama3_2"]
LOSSES = [{}, {"assistant_only": True}]

TURNS = [user("One"), assistant("Two"), user("Three"), assistant(" Four \n")]
INLINE = [
    user("One"),
    assistant("<think>\nRa\n</think>\n\nTwo"),
    user("Three"),
    assistant("<think>\nRb\n</think>\n\nFour"),
]
APART = [
    user("One"),
    assistant("Two") | {"reasoning_content": "Ra"},
    user("Three"),
    assistant("Four") | {"reasoning_content": "Rb"},
]
CALLS = {
    "messages": [*tool_chat("weather", {"city": "Oslo"}), user("More"), assistant("No")],
    "tools": [tool("weather", "city")],
}


def tokenizer_with(name):
    tokenizer = tiny.make_tokenizer()
    tokens = TOKENS[name.removesuffix("_training")]
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": tokens[0], "extra_special_tokens": tokens[1:]})
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    return tokenizer


def trl_row(name, row, assistant_only=False):
    """As TRL's trainer prepares it: for `assistant_only_loss` it swaps in its tagged template."""
    tokenizer = tokenizer_with(f"{name}_training" if assistant_only else name)
    options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
    messages = row.get("messages") or row["prompt"] + row["completion"]
    whole = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=assistant_only, **options)
    ids, start = whole["input_ids"], 0
    if "prompt" in row:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, **options)["input_ids"]
        start = next((at for at, token in enumerate(prompt) if token != ids[at]), len(prompt))
    mask = whole.get("assistant_masks", [1] * len(ids))
    return ids, [
        token if kept and at >= start else -100 for at, (token, kept) in enumerate(zip(ids, mask, strict=True))
    ]


def trained(name, row, **options):
    tokenizer = tokenizer_with(name)
    return "|".join(labelled_text(tokenizer, encode([row], tokenizer, **options)[0].labels))


def test_the_oracle_is_what_trls_trainer_prepares(tiny_model, tmp_path):
    import datasets
    import transformers
    import trl

    for name, row in (("qwen2_5", CALLS), ("qwen3", {"prompt": APART[:3], "completion": APART[3:]})):
        trainer = trl.SFTTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(tiny_model()),
            trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, assistant_only_loss=True),
            train_dataset=datasets.Dataset.from_list([row]),
            processing_class=tokenizer_with(name),
        )
        assert trl_row(name, row, True) == tuple(trainer.train_dataset[0][key] for key in ("input_ids", "labels"))


@pytest.mark.parametrize("name", TOKENS)
def test_tokens_and_labels_are_trls(name):
    rows = [{"messages": TURNS}, {"messages": TURNS[:3]}, {"prompt": TURNS[:3], "completion": TURNS[3:]}]
    rows += [{"prompt": TURNS[:1], "completion": TURNS[1:], "chat_template_kwargs": {"enable_thinking": False}}]
    rows += [{"messages": [{"role": "system", "content": "Be brief."}, *TURNS]}] * (name != "gemma")
    rows += [CALLS] * (name in WITH_TOOLS)
    assert encode(rows, tokenizer_with(name)) == [trl_row(name, row) for row in rows]
    if name in TAGGED:
        rows += [{"messages": INLINE}, {"prompt": INLINE[:3], "completion": INLINE[3:]}]
        rows += [{"messages": APART}] * (name == "qwen3")
        expected = [trl_row(name, row, assistant_only=True) for row in rows]
        for each in (name, f"{name}_training"):
            assert encode(rows, tokenizer_with(each), assistant_only=True) == expected


@pytest.mark.parametrize("name", ["llama3_1", "llama3_2"])
def test_templates_that_trl_cannot_label_are_labelled_too(name):
    call = '{"name": "weather", "parameters": {"city": "Oslo"}}'
    assert trained(name, CALLS, assistant_only=True) == f"{call}<|eot_id|>|It is 17.<|eot_id|>|No<|eot_id|>"


@pytest.mark.parametrize("options", LOSSES)
@pytest.mark.parametrize("name", TOKENS)
def test_all_reasoning_is_trained_or_the_row_is_refused(name, options):
    for turns in (INLINE, APART):
        for row in ({"messages": turns}, {"prompt": turns[:1], "completion": turns[1:]}):
            if turns is APART and name not in ("qwen3", "deepseek_r1_distill"):
                with pytest.raises(OnefitError, match="leaves out the reasoning of message 1"):
                    trained(name, row, **options)
            else:
                text = trained(name, row, **options)
                assert "Ra\n</think>\n\nTwo" in text
                assert "<think>\nRb\n</think>\n\nFour" in text


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill"])
def test_dpo_keeps_the_reasoning_of_both_sides(name):
    tokenizer = tokenizer_with(name)
    row = {"prompt": INLINE[:1], "chosen": INLINE[1:], "rejected": INLINE[3:]}
    [pair] = PairEncoder(tokenizer).encode(read_records("rows", [row], []))
    assert pair.prompt == tokenizer.apply_chat_template(INLINE[:1], add_generation_prompt=True)["input_ids"]
    assert all(each in tokenizer.decode(pair.chosen) for each in ("Ra", "Rb"))
    assert "Rb" in tokenizer.decode(pair.rejected)


def test_the_reasoning_of_an_unlabelled_turn_may_go():
    row = {"prompt": APART[:3], "completion": TURNS[3:]}
    for name in ("qwen3", "qwen2_5"):
        assert encode([row], tokenizer_with(name)) == [trl_row(name, row)]


def test_text_around_a_think_block_is_kept():
    assert "Well. <think>Ra</think>Two" in trained(
        "qwen3", {"messages": [user("One"), assistant("Well. <think>Ra</think>Two")]}
    )


@pytest.mark.parametrize("key", ["reasoning", "thinking"])
def test_reasoning_under_another_name_is_reasoning_content(key):
    [message] = read_messages("messages", [assistant("Two") | {key: "Ra"}])
    assert message["reasoning_content"] == "Ra"
    assert "<think>\nRa\n</think>" in Template(tokenizer_with("qwen3")).render([user("One"), message])


@pytest.mark.parametrize("name", sorted(TOKENS.keys() - WITH_TOOLS))
def test_calls_and_tools_that_a_template_does_not_write_are_refused_by_every_trainer(name):
    tokenizer, (question, call) = tokenizer_with(name), CALLS["messages"][:2]
    for options in LOSSES:
        with pytest.raises(OnefitError, match=r"row 0.*leaves out the tool_calls of message 1"):
            encode([{"messages": [question, call]}], tokenizer, **options)
    with pytest.raises(OnefitError, match="tools were given"):
        encode([{"messages": TURNS, "tools": CALLS["tools"]}], tokenizer)
    with pytest.raises(OnefitError, match="leaves out the tool_calls"):
        list(
            PairEncoder(tokenizer).encode(
                read_records("rows", [{"prompt": [question], "chosen": [call], "rejected": TURNS[3:]}], [])
            )
        )
    with pytest.raises(OnefitError, match="leaves out the tool_calls"):
        list(Prompts("rows", [{"prompt": [question, call, question]}], tokenizer, {}).ids())


@pytest.mark.parametrize(
    ("name", "turns", "lost"),
    [
        ("llama3_1", [user("Go."), CALLS["messages"][1] | {"content": "Wait."}], r"content of message 1 \(assistant"),
        ("phi3", [user("Go."), {"role": "tool", "content": "17"}, assistant("17")], r"content of message 1 \(tool"),
        ("qwen3", [{"role": "critic", "content": "a"}, *TURNS], r"content of message 0 \(critic"),
        ("deepseek_r1_distill", [{"role": "system", "content": "a"}] * 2 + TURNS, r"content of message 0 \(system"),
    ],
)
def test_a_turn_that_the_template_skips_is_refused(name, turns, lost):
    with pytest.raises(OnefitError, match=lost):
        trained(name, {"messages": turns})


def test_text_parts_go_to_a_template_that_reads_them():
    parts = [{"type": "text", "text": text} for text in ("light", "house")]
    row = {"messages": [user(parts), assistant(parts)]}
    for options in LOSSES:
        assert encode([row], tokenizer_with("gemma3"), **options) == [trl_row("gemma3", row, **options)]
    assert trained("gemma3", row).count("lighthouse") == 2
    for name in ("qwen3", "qwen2_5", "llama3"):  # These skip a list, fail on it, and print it.
        assert trained(name, row).count("light\nhouse") == 2


@pytest.mark.parametrize("name", ["qwen3_instruct_2507", "qwen3_instruct_2507_training"])
def test_a_reply_of_weight_zero_is_out_of_the_loss(name):
    turns = [TURNS[0], TURNS[1] | {"weight": 0}, TURNS[2], assistant("Four") | {"weight": 1}]
    assert trained(name, {"messages": turns}, assistant_only=True) == "Four<|im_end|>\n"
    whole = tokenizer_with(name).apply_chat_template(turns, tokenize=False)
    assert trained(name, {"messages": turns}) == whole.replace("Two<|im_end|>\n", "|")
    questions_out = [turn | {"weight": int(turn["role"] == "assistant")} for turn in turns]
    assert trained(name, {"messages": questions_out}) == "Two<|im_end|>\n|Four<|im_end|>\n"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "deepseek_r1_distill"])
def test_the_work_of_assistant_only_loss_is_linear_in_the_turns(name, monkeypatch):
    tokenizer, rendered = tokenizer_with(name), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer,
        "apply_chat_template",
        lambda turns, **options: rendered.append(len(turns)) or apply(turns, **options),
    )
    row = {"messages": INLINE * 100}
    assert encode([row], tokenizer, assistant_only=True) == [trl_row(name, row, assistant_only=True)]
    assert sum(rendered) < 10 * 400


@pytest.mark.parametrize(
    "source", ["{{ 1 // 0 }}", "{{ 2.0 ** 9999 }}", "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{% if"]
)
def test_any_failure_of_a_template_is_named(source):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = source
    with pytest.raises(OnefitError, match="row 0: The chat template failed"):
        encode([{"messages": TURNS}], tokenizer)
