"""KTO and ORPO against TRL, in each form of data, and what the planner and a resumption must leave alone."""

import logging

import datasets
import oracle
import pytest
import tiny
import trl
from oracle import IN_ORDER, LAST_GRADIENT, QUIET, TRL_ON_CPU, assert_same_gradients, logged
from trl.experimental import orpo

import onefit
from onefit import BitsAndBytesConfig, LoraConfig, OnefitError

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, and far too low."},
    {"prompt": "A prompt that is longer:", "chosen": " yes", "rejected": " no"},
    {"prompt": "2", "chosen": " and two make four, as they always have", "rejected": " and two make five"},
    {"prompt": "Say", "chosen": " something of use", "rejected": "!"},
    {"prompt": "Last of all", "chosen": ", goodbye", "rejected": " nothing"},
]
UNPAIRED = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
    for pair, label in zip(PAIRS, (True, False, True, False, False), strict=True)
]
LOGITS = {"logits/chosen", "logits/rejected"}
SMALL = QUIET | IN_ORDER | LAST_GRADIENT | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
KINDS = {"kto": (onefit.KTOTrainer, UNPAIRED), "orpo": (onefit.ORPOTrainer, PAIRS)}


def as_chats(rows):
    def turn(name, text):
        return [{"role": "user" if name == "prompt" else "assistant", "content": text}]

    return [{name: each if name == "label" else turn(name, each) for name, each in row.items()} for row in rows]


def make(kind, model, output_dir, device, rows=None, **options):
    trainer, usual = KINDS[kind]
    options = SMALL | {"output_dir": output_dir, "device": device, "dtype": "float32"} | options
    return trainer(model, train_dataset=rows or usual, **options)


def run_both(kind, folder, lora, device, tmp_path, rows, options, tokenizer):
    """Holds the logs, the last gradient and an evaluation to TRL's. Returns our trainer."""
    adapter = oracle.make_adapter(folder, tmp_path / "adapter") if lora else None
    trainer, config = (trl.KTOTrainer, trl.KTOConfig) if kind == "kto" else (orpo.ORPOTrainer, orpo.ORPOConfig)
    keeper = oracle.GradientKeeper()
    theirs = trainer(
        oracle.torch_model(folder, adapter),
        args=config(tmp_path / "trl", **TRL_ON_CPU, **SMALL | options),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[1:]),
        processing_class=tokenizer,
        callbacks=[keeper],
    )
    theirs.train()
    model = oracle.our_model(folder, adapter)
    with make(
        kind, model, tmp_path, device, rows, eval_dataset=rows[1:], processing_class=tokenizer, **options
    ) as ours:
        ours.train()
        oracle.assert_same_logs(ours, theirs, but=LOGITS)
        assert_same_gradients(oracle.our_gradients(tmp_path, ours.state.global_step), keeper.gradients)
        oracle.assert_same_evaluation(ours.evaluate(), theirs.evaluate(), but=LOGITS)
    return ours


@pytest.mark.parametrize(
    ("lora", "rows", "options"),
    [
        (False, UNPAIRED, {"desirable_weight": 1.7, "undesirable_weight": 0.8, "per_device_eval_batch_size": 3}),
        (True, as_chats(UNPAIRED), {"beta": 0.3}),
        (True, PAIRS, {"max_length": 22, "max_steps": 3}),
        (False, UNPAIRED, {"loss_type": "apo_zero_unpaired", "precompute_ref_log_probs": False}),
    ],
    ids=["weights", "chats", "cut pairs", "apo"],
)
def test_kto_follows_trl(tiny_model, device, tmp_path, lora, rows, options):
    ours = run_both("kto", tiny_model(), lora, device, tmp_path, rows, options, tiny.make_tokenizer())
    assert "loss_type" in options or max(logged(ours, "kl")) > 0.01


@pytest.mark.parametrize(
    ("lora", "rows", "options", "start"),
    [(False, PAIRS, {"beta": 0.7, "max_length": 30}, tiny.START), (True, as_chats(PAIRS), {}, None)],
    ids=["cut text", "chats"],
)
def test_orpo_follows_trl(tiny_model, device, tmp_path, lora, rows, options, start):
    tokenizer = tiny.make_tokenizer()
    tokenizer.bos_token = start
    # With a short last batch, TRL would cut the per-pair metrics of that step's other batches to its size.
    run_both("orpo", tiny_model(), lora, device, tmp_path, [*rows, rows[0]], options, tokenizer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("start", ["qlora", "full"])
def test_a_resumed_run_is_the_unbroken_one(tiny_model, device, tmp_path, kind, start):
    def run(name, checkpoint=None):
        options = {"max_steps": 4, "save_steps": 2, "disable_dropout": False}
        if start == "qlora":
            options["peft_config"] = LoraConfig(target_modules="all-linear", lora_dropout=0.3)
            options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
        with make(kind, tiny_model(), tmp_path / name, device, **options) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "loss"), oracle.saved_weights(tmp_path / name / "checkpoint-4")

    oracle.assert_learns_and_resumes(run, tmp_path, device)


@pytest.mark.parametrize("kind", KINDS)
def test_the_smallest_plan_and_two_replicas_give_the_same_gradient(
    tiny_model, device, devices, tmp_path, monkeypatch, kind
):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    batch = {"per_device_train_batch_size": 4}
    roomy = make(kind, tiny_model(), tmp_path / "roomy", device, **batch)
    tight = make(kind, tiny_model(), tmp_path / "tight", device, memory_budget=oracle.planned(roomy).minimum, **batch)
    assert tight.plan.settings["micro_batch_tokens"] < roomy.plan.settings["micro_batch_tokens"]
    with roomy, tight, make(kind, tiny_model(), tmp_path / "two", devices(2), per_device_train_batch_size=2) as two:
        for trainer in (roomy, tight, two):
            trainer.train()
        oracle.greedy(tight.llm, [[1, 2]])
        oracle.assert_exact(tight)
    assert kind != "kto" or logged(roomy, "kl")[1] > 0.01
    for name in ("tight", "two"):
        assert_same_gradients(oracle.our_gradients(tmp_path / name, 2), oracle.our_gradients(tmp_path / "roomy", 2))


def test_kto_evaluates_new_rows_only_while_it_has_the_reference(tiny_model, device, tmp_path):
    flipped = [row | {"label": not row["label"]} for row in UNPAIRED]
    with make("kto", tiny_model(), tmp_path, device) as trainer:
        trainer.train()
        assert trainer.evaluate(UNPAIRED)["eval_loss"] + trainer.evaluate(flipped)["eval_loss"] == pytest.approx(1)
        with pytest.raises(OnefitError, match="precompute_ref_log_probs=False"):
            trainer.evaluate(UNPAIRED[1:])


def test_kto_takes_token_ids_with_no_prompt_and_notes_unbalanced_labels(tiny_model, device, tmp_path, caplog):
    caplog.set_level(logging.INFO, onefit.__name__)
    rows = [{"prompt": prompt, "completion": ids, "label": len(ids) == 1} for prompt, ids in (([1], [2]), ([], [3, 4]))]
    with make("kto", tiny_model(), tmp_path, device, [*rows, rows[1]]) as trainer:
        trainer.train()
    assert logged(trainer, "loss")[0] == pytest.approx(0.5, abs=1e-5)
    assert "1 desirable and 2 undesirable rows" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_sampling_strategy": "random"}, 'Set train_sampling_strategy="sequential"'),
        ({"per_device_train_batch_size": 1}, "per_device_train_batch_size must be at least 2"),
        ({"per_device_eval_batch_size": 0}, "per_device_eval_batch_size"),
        ({"desirable_weight": -1}, "desirable_weight"),
        ({"rows": [{"prompt": "a", "completion": "b"}]}, "row 0: expected the column label"),
        ({"rows": [{"prompt": "a", "completion": "b", "label": 0.5}]}, "label must be true or false"),
        ({"rows": [{"completion": "b", "label": True}]}, "expected the columns prompt and completion"),
        ({"rows": [as_chats(UNPAIRED)[0] | {"prompt": "a"}]}, "prompt must be one too"),
    ],
)
def test_kto_refuses_wrong_options_and_rows(tiny_model, device, tmp_path, options, message):
    with pytest.raises(OnefitError, match=message):
        make("kto", tiny_model(), tmp_path, device, **options)
