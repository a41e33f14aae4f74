"""Rows stay whole unless `max_length` cuts them, and a long one costs no more than what is kept of it."""

import json
import logging
import random
import subprocess
import sys

import oracle
import pytest
import tiny
import transformers
from any_trainer import make_trainer
from messages import assistant, user
from test_data import encode
from test_row_fields import ROWS as USUAL_ROWS

from onefit import DoesNotFit, OnefitError
from onefit.data.tokenizing import Text, TextEncoder

ROWS = USUAL_ROWS | dict.fromkeys(("kto", "orpo", "reward"), USUAL_ROWS["dpo"])


@pytest.fixture
def long_model(tiny_model):
    return tiny_model(max_position_embeddings=2048)


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto", "orpo", "reward", "online_dpo"])
def test_a_row_is_whole_up_to_the_models_length(kind, long_model, training_options):
    def make(length, **options):
        return make_trainer(kind, long_model, [ROWS[kind] | {"prompt": "a" * length}], **training_options | options)

    with make(1500) as trainer:
        preview = trainer.preview()
    assert (preview.cut, preview.dropped) == (0, 0) and "".join(span.text for span in preview.first[0]).count(
        "a"
    ) == 1500
    with pytest.raises(OnefitError, match="Set max_length=2048"):
        make(3000)
    with pytest.raises(OnefitError, match="Set max_length=1000"):
        make(1500, max_model_len=1000)


@pytest.mark.parametrize("kind", ["sft", "dpo", "online_dpo"])
def test_a_row_that_does_not_fit_is_offered_a_length_that_does(kind, tiny_model, training_options):
    options = training_options | {"device": "cpu", "memory_budget": 24 * 2**20, "per_device_train_batch_size": 1}
    model, row = tiny_model(max_position_embeddings=65536), ROWS[kind] | {"prompt": "a" * 60_000}
    with pytest.raises(DoesNotFit, match="max_length=") as refusal:
        make_trainer(kind, model, [row], **options)
    offered = int(str(refusal.value).partition("max_length=")[2].split()[0])
    options |= {} if kind == "online_dpo" else {"truncation_mode": "keep_end"}
    with make_trainer(kind, model, [row], max_length=offered, **options) as trainer:
        assert trainer.preview().cut == 1


def test_a_reward_model_drops_pairs_only_for_max_length_and_says_how_many(long_model, training_options, caplog):
    rows = [ROWS["reward"] | {"rejected": "c" * length} for length in (1, 998, 999, 3000)]  # With 2 more tokens each.

    def make(**options):
        return make_trainer("reward", long_model, rows, **training_options | options)

    with pytest.raises(OnefitError, match=r"length, in 1 of its 4 pairs\. Set max_length=2048 to drop those"):
        make()
    with pytest.raises(OnefitError, match=r"max_model_len, in 2 of its 4 pairs\. Set max_length=1000 to drop those"):
        make(max_model_len=1000)
    with make(max_model_len=1000, max_length=1000) as trainer:
        assert (trainer.preview().cut, trainer.preview().dropped) == (0, 2)
        assert trainer.train().metrics["train_loss"] > 0
    assert ("onefit", logging.WARNING) in [each[:2] for each in caplog.record_tuples if "2 of 4 pairs" in each[2]]


def test_a_prompt_beyond_the_models_length_is_offered_a_cut_in_grpo(long_model, training_options):
    rows = [{"prompt": "a" * 3000}]
    with pytest.raises(OnefitError, match="Set max_prompt_length=2044"):
        make_trainer("grpo", long_model, rows, **training_options)
    with make_trainer("grpo", long_model, rows, max_prompt_length=2044, **training_options) as trainer:
        assert trainer.preview().cut == 1


def test_packs_have_1024_tokens_and_a_longer_row_stands_alone(make_sft, long_model):
    rows = oracle.random_rows([1500, 600, 600, 400])
    trainer = make_sft(rows, long_model, packing=True, per_device_train_batch_size=1, max_steps=3, **oracle.IN_ORDER)
    trainer.train()
    assert oracle.logged(trainer, "num_tokens")[:3] == [1500, 2500, 3100]
    assert oracle.logged(trainer, "loss")[0] == pytest.approx(
        oracle.torch_loss(oracle.torch_model(long_model), rows[:1]).item(), abs=1e-4
    )


def test_trls_config_keeps_its_length(make_sft, long_model, tmp_path):
    import trl

    args = trl.SFTConfig(tmp_path, use_cpu=True, bf16=False)
    trainer = make_sft([{"text": "a" * 1500}], long_model, args=args, device="cpu")
    assert (trainer.args.max_length, trainer.preview().cut) == (1024, 1)


def awkward_text():
    pieces = ["word ", "Grüße, 世界🙂", "1234567" * 300, "a" * 3001, " " * 900, "\n\n", tiny.END, "ab" * 40]
    return "".join(random.Random(0).choices(pieces, [400, 100, 1, 1, 1, 40, 10, 10], k=4000))


def test_windows_give_the_tokens_of_the_whole_text(real_model):
    # Llama 2's tokenizer has no words to divide a text by, and puts a space and a start token before it.
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        "\u2581",
        "a",
        "b",
        "aa",
        "\u2581a",
        "ab",
        "\u2581\u2581",
        *(f"<0x{byte:02X}>" for byte in range(256)),
    ]
    merges = [("\u2581", "a"), ("a", "a"), ("a", "b"), ("\u2581", "\u2581")]
    llama = transformers.LlamaTokenizer(
        {piece: index for index, piece in enumerate(pieces)}, merges, add_bos_token=True, add_eos_token=True
    )
    text = awkward_text()
    for tokenizer in (transformers.AutoTokenizer.from_pretrained(real_model), llama):
        encoder = TextEncoder(tokenizer, limit=2, keep_end=True)
        assert len(text) > 6 * encoder.budget
        assert encoder.encode([Text(text)])[0].ids.tolist() == tokenizer(text)["input_ids"]


@pytest.mark.parametrize("keep_end", [False, True])
def test_a_cut_row_has_the_labels_of_the_whole_one(keep_end):
    rows = [
        {"messages": [user("Hi"), assistant("Hello")] * 400},
        {"prompt": [user("a" * 9000)], "completion": [assistant("b")]},
    ]
    kept = slice(-101, None) if keep_end else slice(101)
    expected = [(ids[kept], labels[kept]) for ids, labels in encode(rows, assistant_only=True)]
    assert encode(rows, assistant_only=True, limit=100, keep_end=keep_end) == expected


PEAK = r"""
import json, re, sys
sys.modules["torch"] = None
import onefit

def status(name):
    return 1024 * int(re.search(name + r":\s*(\d+)", open("/proc/self/status").read())[1])

model, output_dir, count = sys.argv[1:]
tokenizer = onefit.AutoTokenizer.from_pretrained(model)
options = {"processing_class": tokenizer, "output_dir": output_dir, "device": "cpu", "max_length": 128}
make = lambda rows: onefit.SFTTrainer(model, train_dataset=rows, **options)
make([{"text": "warm"}]).close()
rows = [{"text": "some words " * (10**7 // 11 // int(count))} for _ in range(int(count))]
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
with make(rows) as trainer:
    print(json.dumps([status("VmHWM") - before, trainer.plan.host, trainer.preview().cut]))
"""


@pytest.mark.parametrize("count", [1, 100])
def test_ten_megabytes_are_cut_within_the_host_plan(count, tiny_model, tmp_path):
    growth, planned, cut = json.loads(
        subprocess.check_output([sys.executable, "-c", PEAK, tiny_model(), tmp_path, str(count)])
    )
    print("bytes of growth", growth)
    assert cut == count
    assert growth <= planned
