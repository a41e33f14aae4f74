"""The plan's estimates of time, and the cards that it can be made for."""

import subprocess
import sys

import oracle
import pytest
from paths import MODELS, ROOT

import onefit

GIB = 2**30
MODEL = MODELS / "llama-3.2-1b"
LORA = onefit.LoraConfig(r=16, target_modules="all-linear")
WEIGHTS = 1.236e9


def llm(target="h100", **options):
    return onefit.LLM(MODEL, target=target, **({"max_model_len": 4096} | options))


def sft(target="h100", length=2048, **options):
    rows = [{"input_ids": [1] * length}] * 64
    config = onefit.SFTConfig(target=target, max_length=length, **options)
    return onefit.SFTTrainer(MODEL, config, train_dataset=rows, peft_config=LORA).plan


def grpo(**options):
    config = onefit.GRPOConfig(target="h100", per_device_train_batch_size=64, max_completion_length=256, **options)
    return onefit.GRPOTrainer(MODEL, oracle.id_sum, config, [{"prompt": [1] * 256}] * 64, peft_config=LORA).plan


def test_a_step_takes_somewhat_longer_than_its_gemms_and_a_run_its_steps():
    plan = sft(num_train_epochs=2)
    step = plan.estimates["step_seconds"]
    assert 1 < step / (8 * 2048 * 4 * WEIGHTS / 705e12) < 2
    assert plan.estimates["run_seconds"] == pytest.approx(16 * step)
    assert plan.estimates["tokens_per_second"] == pytest.approx(8 * 2048 / step)
    assert "estimates of time" in str(plan)
    assert plan.to_dict()["estimates"] == plan.estimates


def test_less_memory_and_a_slower_card_take_longer():
    roomy, tight, slow = (
        plan.estimates["step_seconds"] for plan in (sft(), sft(memory_budget="4GiB"), sft("a100-80gb"))
    )
    assert roomy < tight < slow


def test_a_step_has_its_share_of_the_rollouts_and_the_references_pass():
    plain, reused, anchored = (plan.estimates for plan in (grpo(), grpo(num_iterations=2), grpo(beta=0.1)))
    assert plain["rollout_seconds"] == pytest.approx(llm().estimate_seconds(8, 256, 256, n=8), rel=0.25)
    assert plain["step_seconds"] - reused["step_seconds"] == pytest.approx(plain["rollout_seconds"] / 2, rel=0.05)
    assert anchored["step_seconds"] > plain["step_seconds"]


def test_one_sequence_takes_somewhat_longer_than_reading_the_weights():
    engine = llm()
    seconds = engine.estimate_seconds(1, 256, 256)
    assert 1 < seconds / (256 * 2 * WEIGHTS / 3.15e12) < 1.6
    assert engine.plan.estimates["tokens_per_second_alone"] == pytest.approx(256 / seconds)
    assert llm("h200").estimate_seconds(1, 256, 256) < seconds < llm("l4").estimate_seconds(1, 256, 256)


def test_waves_and_the_cache_are_in_the_time_of_a_call():
    seconds = llm().estimate_seconds(64, 2000, 2000)
    assert llm(max_num_seqs=8).estimate_seconds(64, 2000, 2000) > 2 * seconds
    assert llm(kv_cache_dtype="fp8").estimate_seconds(64, 2000, 2000) < 0.85 * seconds


@pytest.mark.long
def test_each_estimate_is_within_15_percent_of_the_recorded_time():
    printed = subprocess.run([sys.executable, ROOT / "bench/estimates.py"], capture_output=True, text=True, check=True)
    ratios = {name: float(ratio) for name, ratio in (line.split(": ") for line in printed.stdout.splitlines())}
    assert len(ratios) > 50
    assert {name: ratio for name, ratio in ratios.items() if abs(ratio - 1) > 0.15} == {}


def test_many_quantised_experts_get_micro_batches_that_repay_their_panels():
    """With 2,048 tokens the portable kernel runs, and a step takes twice as long."""
    lora = onefit.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    rows = [{"input_ids": [1] * 2048}] * 8
    trainer = onefit.SFTTrainer(
        MODELS / "gpt-oss-120b", train_dataset=rows, peft_config=lora, target="h100", max_length=2048
    )
    assert trainer.plan.settings["micro_batch_tokens"] >= 8192


@pytest.mark.parametrize("call", [(0, 1, 1), (1, 1, -1), (2**40, 1, 1, 2**40), (1, 4000, 97)])
def test_a_call_that_could_not_run_has_no_estimate(call):
    with pytest.raises(onefit.OnefitError, match=r"at least one prompt|max_model_len=4096"):
        llm().estimate_seconds(*call)


@pytest.mark.parametrize(
    ("target", "size"),
    [("H100", 80), ("RTX PRO 6000", 96), ("rtx-5090", 32), ("A100 40GB", 40), ("rtx4090-48gb", 48), ("12GiB", 12)],
)
def test_a_target_by_any_spelling_or_size(target, size):
    assert 0.96 * size * GIB < oracle.planned(llm(target)).budget < size * GIB


def test_todays_cards_decode_in_the_order_of_their_bandwidth():
    cards = ("B200", "H200", "H100", "RTX 5090", "RTX PRO 6000", "L4")
    seconds = [llm(card).estimate_seconds(1, 16, 256) for card in cards]
    assert seconds[0] < seconds[1] < seconds[2] < min(seconds[3:5]) and max(seconds[3:5]) < seconds[5]


@pytest.mark.parametrize("target", ["h1000", "gb", "0gb", "h100-gb", "1.5gb", "h100-80tb", "99999999999999999999gb"])
def test_an_unknown_target_is_refused(target):
    with pytest.raises(onefit.OnefitError, match=r"is not known.*rtxpro6000.*48gb"):
        llm(target)
