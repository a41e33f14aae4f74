"""Distillation against TRL's on the same completions, its plan, its resumption and what it learns."""

import re

import datasets
import oracle
import pytest
import tiny
import trl
from conftest import REAL_MODEL
from oracle import LAST_GRADIENT, QUIET, TRL_ON_CPU, assert_close, assert_same_gradients, logged
from paths import MODELS

import onefit
from onefit import BitsAndBytesConfig, LoraConfig, OnefitError

ROWS = [
    {"prompt": prompt} for prompt in ("one", "a second prompt, which fills a page", "3", "four", "the fifth", "six")
]
ENDING_EARLY = {"generation_kwargs": {"logit_bias": {tiny.END_ID: 3.0, tiny.PAD_ID: -100.0}}}
SMALL = (
    {"per_device_train_batch_size": 3, "max_completion_length": 12, "shuffle_dataset": False} | QUIET | LAST_GRADIENT
)
SUBJECTS = "rain bread iron music sleep glass trains bees salt winter maps chess coffee rivers clocks paper"


def make(model, teacher, output_dir, device, *, lora=None, eval_rows=None, **options):
    options = {"device": device, "dtype": "float32"} | SMALL | ENDING_EARLY | options
    return onefit.DistillationTrainer(
        model, teacher, train_dataset=ROWS, eval_dataset=eval_rows, peft_config=lora, output_dir=output_dir, **options
    )


@pytest.mark.parametrize(
    ("families", "lora", "options"),
    [
        (("llama", "qwen3"), False, {}),
        (("gemma2", "granite"), True, {"beta": 0.0, "temperature": 0.7}),
        (
            ("granite", "gemma2"),
            False,
            {"beta": 0.3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
        ),
        (("granitemoe", "qwen3_moe"), False, {}),
    ],
    ids=["reverse", "forward", "jensen-shannon", "experts"],
)
def test_it_follows_trl_on_the_same_completions(tiny_model, device, tmp_path, monkeypatch, families, lora, options):
    student, teacher = tiny_model(families[0]), tiny_model(families[1], hidden_size=96, seed=1)
    adapter = oracle.make_adapter(student, tmp_path / "adapter") if lora else None
    sampled = []

    class Recorder(onefit.TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "train_loss" not in logs:
                sampled.append([sample.ids for sample in ours._latest.samples])

    class Replay(trl.DistillationTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            return sampled.pop(0)

    monkeypatch.setattr(trl.trainer.distillation_trainer, "shuffle_sequence_dict", lambda batch: batch)
    keeper = oracle.GradientKeeper()
    theirs = Replay(
        oracle.torch_model(student, adapter),
        oracle.torch_model(teacher),
        trl.DistillationConfig(tmp_path / "trl", **TRL_ON_CPU, **SMALL | options),
        datasets.Dataset.from_list(ROWS),
        datasets.Dataset.from_list(ROWS[:2]),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper],
    )
    model = oracle.our_model(student, adapter)
    with make(model, teacher, tmp_path, device, eval_rows=ROWS[:2], callbacks=[Recorder], **options) as ours:
        ours.train()
        theirs.train()
        assert not sampled and min(logged(ours, "completions/clipped_ratio")) < 1
        # TRL's entropy is a mean of the batches' means, and ours is that of the step's tokens.
        oracle.assert_same_logs(ours, theirs, but={"entropy"} if "gradient_accumulation_steps" in options else set())
        assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)
        oracle.assert_same_evaluation(ours.evaluate(), theirs.evaluate())


@pytest.mark.parametrize("start", ["qlora", "full"])
def test_a_resumed_run_is_the_unbroken_one(tiny_model, device, tmp_path, start):
    def run(name, checkpoint=None):
        options = {"max_steps": 5, "save_steps": 3, "shuffle_dataset": True}
        if start == "qlora":
            options["lora"] = LoraConfig(target_modules="all-linear", lora_dropout=0.3)
            options["quantization_config"] = four_bits = BitsAndBytesConfig(load_in_4bit=True)
            options["teacher_model_init_kwargs"] = {"quantization_config": four_bits}
        with make(tiny_model(), tiny_model("qwen3"), tmp_path / name, device, **options) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "loss"), oracle.saved_weights(tmp_path / name / "checkpoint-5")

    losses, weights = run("whole")
    resumed_losses, resumed_weights = run("resumed", tmp_path / "whole" / "checkpoint-3")
    tolerance = 0 if device.startswith("cpu") else 1e-4
    assert resumed_losses == pytest.approx(losses, abs=tolerance, rel=0)
    assert_close(resumed_weights, weights, tolerance)


def test_the_smallest_plan_is_exact_and_two_replicas_give_the_same_gradient(
    tiny_model, device, devices, tmp_path, monkeypatch
):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    models, batch = (tiny_model(), tiny_model("gemma4", vocab=330)), {"per_device_train_batch_size": 6}
    roomy = make(*models, tmp_path / "roomy", device, **batch)
    tight = make(*models, tmp_path / "tight", device, memory_budget=oracle.planned(roomy).minimum, **batch)
    assert tight.plan.settings["micro_batch_tokens"] < roomy.plan.settings["micro_batch_tokens"]
    with roomy, tight, make(*models, tmp_path / "two", devices(2)) as two:
        for trainer in (roomy, tight, two):
            trainer.train()
        oracle.assert_exact(tight)
    for name in ("tight", "two"):
        assert_same_gradients(oracle.our_gradients(tmp_path / name, 2), oracle.our_gradients(tmp_path / "roomy", 2))


def test_a_teacher_with_an_adapter_is_that_model(tiny_model, device, tmp_path):
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", lora_dropout=0.5)
    options = {"disable_dropout": True, "learning_rate": 0.0, "log_completions": True, "num_completions_to_print": 0}
    with make(oracle.our_model(tiny_model(), adapter), adapter, tmp_path / "same", device, **options) as same:
        same.train()
    with make(tiny_model(), adapter, tmp_path / "other", device) as other:
        other.train()
    assert max(map(abs, logged(same, "loss"))) < 1e-5 < 0.01 < min(logged(other, "loss"))
    assert len((tmp_path / "same" / "completions.jsonl").read_text().splitlines()) == 6


def test_the_plan_holds_the_teacher_and_the_logits_of_a_chunk_alone(tmp_path):
    student, teacher = (MODELS / name for name in ("qwen3-0.6b", "qwen3-4b"))
    options = {"target": "a100-40gb", "max_completion_length": 8192, "per_device_train_batch_size": 1}
    with onefit.DistillationTrainer(
        student, teacher, train_dataset=[{"prompt": [1]}], peft_config=LoraConfig(), output_dir=tmp_path, **options
    ) as trainer:
        parts, settings = oracle.planned(trainer).parts, trainer.plan.settings
    assert parts["teacher"] == pytest.approx(2 * 4.02e9, rel=0.01)
    assert settings["head_chunk_rows"] <= settings["micro_batch_tokens"] / 2
    assert parts.get("logits", 0) <= 2.01 * settings["head_chunk_rows"] * 151936 * 2


def test_a_wrong_teacher_or_option_is_refused(tiny_model, device, devices, tmp_path):
    other = tiny.make_model(tmp_path / "other", "llama", vocab=300)
    tiny.make_tokenizer([("a", "b"), ("c", "d")]).save_pretrained(other)
    for teacher, options, message in (
        (None, {}, "needs a teacher"),
        (other, {}, "gives another meaning to 3 of the student's 259"),
        (tiny_model(vocab=258, eos_token_id=1), {}, "The teacher has 258 tokens"),
        (tiny_model("gpt2", max_position_embeddings=16), {}, "The teacher has 16 positions"),
        (tiny_model(), {"beta": 1.5}, "beta must be from 0 to 1"),
        (tiny_model(), {"tools": [print]}, "tools="),
        (tiny_model(), {"device": devices(2), "tensor_parallel_size": 2}, "does not go with tensor_parallel_size"),
    ):
        with pytest.raises(OnefitError, match=message):
            make(tiny_model(), teacher, tmp_path / "out", **{"device": device} | options)


@pytest.mark.long
@pytest.mark.downloads
def test_smollm2_135m_moves_towards_the_360m(device, tmp_path):
    subjects = re.findall(r"\w+", SUBJECTS)
    forms = ("What do you know about {}?", "Tell me one fact about {}.", "Why do people like {}?")
    rows = [{"prompt": [{"role": "user", "content": form.format(each)}]} for each in subjects for form in forms]
    options = QUIET | {"max_steps": 9, "per_device_train_batch_size": 4, "max_completion_length": 8}
    options |= {"learning_rate": 1e-3, "beta": 0.5, "eval_dataset": rows[36:], "output_dir": tmp_path, "device": device}
    lora, teacher = LoraConfig(target_modules="all-linear"), REAL_MODEL.replace("135M", "360M")
    with onefit.DistillationTrainer(
        REAL_MODEL, teacher, train_dataset=rows[:36], peft_config=lora, **options
    ) as trainer:
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print("held-out divergence", before, after)
    assert after < 0.85 * before
