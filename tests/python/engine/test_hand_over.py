"""A second trainer takes over the weights of the first, where they lie."""

import gc
import json
import shutil
import weakref
from contextlib import closing
from http.client import HTTPConnection

import oracle
import pytest
from oracle import assert_close, assert_exact, logged, planned, resident_bytes, used

import onefit
from onefit import DoesNotFit, LoraConfig, OnefitError

ROWS, PROMPTS = oracle.random_rows([30, 12, 21]), oracle.random_ids([9, 20])
STEPS = {"max_steps": 2, "learning_rate": 1e-3}


@pytest.fixture
def first(tiny_model, device, tmp_path, monkeypatch):
    """A trainer that has trained every weight."""
    monkeypatch.setenv("ONEFIT_POISON", "1")
    with oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, **STEPS) as trainer:
        trainer.train()
        yield trainer


@pytest.mark.parametrize("lora", [LoraConfig(target_modules="all-linear"), None], ids=["lora", "full"])
@pytest.mark.parametrize("length", [4, 100], ids=["smaller", "larger"])
def test_it_trains_as_if_from_the_saved_weights_and_reads_no_file(tiny_model, device, tmp_path, lora, length):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    sft = oracle.sft_trainer(folder, ROWS * 3, tmp_path, device, lora=lora, **STEPS)
    sft.train()
    sft.save_model(tmp_path / "saved")
    earlier_arena = planned(sft).arena
    weights = folder / "model.safetensors"
    with weights.open("r+b") as file:
        file.seek(weights.stat().st_size // 2)
        file.write(b"\xff" * 4096)

    def run_grpo(model):
        options = STEPS | {"max_completion_length": length, "per_device_train_batch_size": 4}
        with oracle.grpo_trainer(model, oracle.id_sum, PROMPTS, tmp_path, device, **options) as grpo:
            sft.close()
            grpo.train()
            grpo.save_merged(tmp_path / "merged")
            assert_exact(grpo)
            assert (planned(grpo).arena > earlier_arena) == (length == 100)
            return logged(grpo, "grad_norm"), oracle.our_logprobs(grpo.llm, PROMPTS[1])

    norms, logprobs = run_grpo(sft.model)
    assert used(sft)["arena"] == 0
    saved = oracle.our_model(tiny_model(), tmp_path / "saved") if lora else tmp_path / "saved"
    expected_norms, expected_logprobs = run_grpo(saved)
    assert norms == pytest.approx(expected_norms, rel=1e-4)
    assert_close(logprobs, expected_logprobs)


def test_the_first_trainer_says_so_and_its_llm_goes_on(first, tmp_path):
    before = oracle.our_logprobs(first.llm, PROMPTS[0])
    with oracle.sft_trainer(first.model, ROWS, tmp_path, None, dtype="auto", **STEPS) as second:
        assert_close(oracle.our_logprobs(first.llm, PROMPTS[0]), before)
        for use in (first.train, lambda: first.evaluate(ROWS)):
            with pytest.raises(OnefitError, match="later trainer has taken over"):
                use()
        second.train()
        assert logged(second, "loss")[0] < logged(first, "loss")[-1]
        assert oracle.greedy(first.llm, PROMPTS) == oracle.greedy(second.llm, PROMPTS)


def test_a_refused_successor_costs_the_first_trainer_nothing(first, device, tmp_path):
    plan, before = first.plan, oracle.our_logprobs(first.llm, PROMPTS[0])
    with pytest.raises(DoesNotFit) as refusal:
        oracle.sft_trainer(first.model, ROWS, tmp_path, device, memory_budget=planned(first).minimum - 1)
    assert "peft_config" not in str(refusal.value)
    for other_device, options, message in [
        ("cpu:7", {}, "its device must be"),
        (device, {"dtype": "bfloat16"}, "its dtype must be float32"),
        (device, {"lora": LoraConfig()}, "no room for an adapter"),
    ]:
        with pytest.raises(OnefitError, match=message):
            oracle.sft_trainer(first.model, ROWS, tmp_path, other_device, **options)
    assert first.plan == plan
    assert_close(oracle.our_logprobs(first.llm, PROMPTS[0]), before)
    assert first.train().global_step == 2


def test_a_closed_trainer_has_nothing_to_hand_over(first, device, tmp_path):
    first.close()
    with pytest.raises(OnefitError, match="closed"):
        oracle.sft_trainer(first.model, ROWS, tmp_path, device)


@pytest.mark.parametrize("dtypes", [("auto", "fp8"), ("fp8", "auto")])
def test_a_successor_has_the_cache_that_it_asks_for(tiny_model, tmp_path, dtypes):
    model = onefit.AutoModelForCausalLM.from_pretrained(tiny_model())
    ids = ROWS[0]["input_ids"]
    for dtype in dtypes:
        trainer = oracle.sft_trainer(model, ROWS, tmp_path, "cpu", kv_cache_dtype=dtype)
        with oracle.engine(tiny_model(), "cpu", kv_cache_dtype=dtype) as alone:
            oracle.assert_close(oracle.our_logprobs(trainer.llm, ids), oracle.our_logprobs(alone, ids))
    trainer.close()


def test_a_smaller_successor_gives_memory_back(tiny_model, tmp_path):
    model = onefit.AutoModelForCausalLM.from_pretrained(tiny_model(layers=16))
    large = oracle.sft_trainer(model, oracle.random_rows([500] * 4), tmp_path, "cpu", max_steps=1)
    large.train()
    arena, resident = used(large)["arena"], resident_bytes()
    with oracle.sft_trainer(model, ROWS[1:2], tmp_path, "cpu") as small:
        assert resident - resident_bytes() > 0.8 * (arena - used(small)["arena"]) > 10 * 2**20


def test_trainers_that_are_dropped_unclosed_free_their_engine(tiny_model, device, tmp_path):
    """The collector cannot see a reference that C++ holds, so a cycle through one would keep the memory for good."""
    first = oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, **STEPS)
    first.train()
    second = oracle.sft_trainer(first.model, ROWS, tmp_path, device, **STEPS)
    with second.serve(port=0, served_model_name="base") as server:
        second.train()
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            body = json.dumps({"model": "base", "prompt": [1], "max_tokens": 2})
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            assert connection.getresponse().status == 200
    engines = [weakref.ref(trainer._engine) for trainer in (first, second)]
    del first, second, server
    gc.collect()
    assert [engine() for engine in engines] == [None, None]
