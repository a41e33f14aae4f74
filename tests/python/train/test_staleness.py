"""GRPO with `max_staleness`: rollouts of later steps fill the batch, and are carried over updates."""

import itertools
import json
import threading

import oracle
import pytest
import tiny
import torch
from oracle import logged
from test_resume import assert_same_run

from onefit import LoraConfig, OnefitError

PROMPTS = oracle.random_ids([5, 20, 9, 33, 12, 7])
# Completions end at random, and every rule that reads the earlier tokens is on.
RAGGED = {"logit_bias": {tiny.END_ID: 3.0}, "presence_penalty": 0.5, "min_tokens": 2, "stop": ["ab"]}
RUN = {"max_completion_length": 40, "generation_kwargs": RAGGED, "max_steps": 7, "learning_rate": 1e-2}


def run(folder, output_dir, device, resume=None, **options):
    """Gives the trainer, and each call's prompts and completions."""
    seen = []

    def reward(prompts, completion_ids, **_):
        seen.append(list(zip(prompts, completion_ids, strict=True)))
        return oracle.id_sum(completion_ids)

    with oracle.grpo_trainer(folder, reward, PROMPTS, output_dir, device, **RUN | options) as trainer:
        trainer.train(resume)
        oracle.assert_exact(trainer)
    return trainer, seen


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("qwen3_5", {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}),
        ("gemma3", {"generation_kwargs": {"structured_outputs": {"regex": "(ab|c[0-9]d)+e"}}}),
        ("llama", {"steps_per_generation": 2, "per_device_train_batch_size": 4}),
        ("llama", {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}),
    ],
)
def test_with_no_learning_each_step_has_its_on_policy_rollouts(family, options, tiny_model, device, tmp_path):
    """So no prompt is dropped or moved, over several epochs, and a carried rollout goes on as if it never stopped."""
    options = options | {"learning_rate": 0.0}
    _, expected = run(tiny_model(family), tmp_path / "on", device, **options)
    trainer, seen = run(tiny_model(family), tmp_path / "stale", device, max_staleness=3, **options)
    assert seen == expected
    assert len({len(ids) for step in seen for _, ids in step}) > 5
    assert 0 < max(logged(trainer, "staleness")) <= 3


def test_each_token_is_corrected_by_the_probability_under_which_it_was_sampled(tiny_model, device, tmp_path):
    folder, out = tiny_model(), tmp_path / "out"
    options = oracle.LAST_GRADIENT | {"save_steps": 1, "scale_rewards": "none"}
    options |= {"max_completion_length": 200, "per_device_train_batch_size": 4, "seed": 0, "learning_rate": 0.05}
    _, (_, second) = run(folder, out, device, max_staleness=1, **options)
    pending = json.loads((out / "checkpoint-1" / "pending_rollouts.json").read_text())["rollouts"]
    early = [len(each["tokens"]) for rollout in pending for each in rollout["completions"]]
    assert any(0 < count < len(ids) for count, (_, ids) in zip(early, second, strict=True))

    first_policy, policy = oracle.torch_model(folder), oracle.torch_model(out / "checkpoint-1")
    rewards = torch.tensor(oracle.id_sum([ids for _, ids in second]), dtype=torch.float32).view(-1, 4)
    advantages, capped = (rewards - rewards.mean(1, keepdim=True)).flatten(), 0
    for (prompt, ids), count, advantage in zip(second, early, advantages, strict=True):
        before, now = (oracle.torch_logprobs(each, prompt + ids)[-len(ids) :] for each in (first_policy, policy))
        ratio = (now - torch.cat([before[:count], now[count:]])).detach().exp()
        capped += int((ratio > 3).sum())
        (-(ratio.clamp(max=3) * advantage * now).sum() / sum(len(ids) for _, ids in second)).backward()
    assert 0 < capped < sum(early)
    oracle.assert_same_gradients(oracle.our_gradients(out, 2), oracle.torch_gradients(policy))


@pytest.mark.parametrize("options", [{}, {"num_iterations": 2, "speculative_config": {"method": "ngram"}, "top_k": 3}])
def test_resuming_is_exact(options, tiny_model, device, tmp_path):
    if not device.startswith("cpu"):
        pytest.skip("a GPU's rounding varies, and with it the samples")
    options = options | {"max_staleness": 4, "save_strategy": "steps", "save_steps": 1}
    options["lora"] = LoraConfig(r=4, target_modules="all-linear")
    run(tiny_model(), whole := tmp_path / "whole", device, **options)
    for step in (1, 4):
        run(tiny_model(), tmp_path / str(step), device, whole / f"checkpoint-{step}", **options)
        assert_same_run(tmp_path / str(step) / "checkpoint-7", whole / "checkpoint-7", device)
    assert not (whole / "checkpoint-7" / "pending_rollouts.json").exists()


def test_a_checkpoint_resumes_under_other_limits(tiny_model, device, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    for before, after in ((0, 2), (2, 0), (2, 1)):
        run(tiny_model(), first := tmp_path / f"{before}{after}", device, max_staleness=before, **saving)
        shorter = {"max_staleness": after, "max_completion_length": 3, "max_steps": 4}
        _, seen = run(tiny_model(), tmp_path / "next", device, first / "checkpoint-2", **shorter)
        assert len(seen) == 2
        assert max(len(ids) for step in seen for _, ids in step) == 3


def test_a_lower_staleness_holds_from_the_first_step_of_a_resumed_run(tiny_model, device, tmp_path):
    run(tiny_model(), tmp_path / "first", device, max_staleness=4, save_strategy="steps", save_steps=3)
    trainer, _ = run(tiny_model(), tmp_path / "next", device, tmp_path / "first" / "checkpoint-3", max_staleness=1)
    assert max(logged(trainer, "staleness")[3:]) == 1


def test_later_rollouts_go_on_while_a_reward_function_runs(tiny_model, device, tmp_path, monkeypatch):
    """The constraint is asked at each token, and the reward function waits to see that happen."""
    from onefit.inference import structured

    in_reward, sampled, next_mask = threading.Event(), threading.Event(), structured._next_mask
    asked_apart, overlapped = [], []

    def watched(matcher, token):
        if threading.current_thread() is not threading.main_thread():
            asked_apart.append(token)
            # The first step, of at most 16 sequences, comes before the reward function starts.
            if len(asked_apart) > 16 and in_reward.wait(30):
                sampled.set()
        return next_mask(matcher, token)

    def reward(completion_ids, **_):
        if not in_reward.is_set():
            in_reward.set()
            overlapped.append(sampled.wait(30))
        assert oracle.greedy(trainer.llm, [[1, 2]], 2)  # It waits for its turn.
        return oracle.id_sum(completion_ids)

    monkeypatch.setattr(structured, "_next_mask", watched)
    options = {"vllm_structured_outputs_regex": "[a-z]{40}", "max_staleness": 2, "max_steps": 3}
    with oracle.grpo_trainer(tiny_model(), reward, PROMPTS, tmp_path, device, **options) as trainer:
        trainer.train()
    assert overlapped == [True]


# The second step ends the third generation batch, and then makes the fourth and the fifth.
STRADDLING = {"gradient_accumulation_steps": 5, "steps_per_generation": 1, "num_iterations": 2, "max_steps": 3}


@pytest.mark.parametrize(
    ("options", "failing_call", "steps_done", "calls_done"),
    [({}, 2, 2, 2), (STRADDLING, 4, 1, 3), (STRADDLING | {"max_staleness": 0}, 4, 1, 3)],
)
def test_a_reward_that_fails_leaves_a_checkpoint_that_goes_on_exactly(
    options, failing_call, steps_done, calls_done, tiny_model, device, tmp_path
):
    calls = itertools.count()

    def reward(completion_ids, **_):
        if next(calls) == failing_call:
            raise ValueError("no answer")
        return oracle.id_sum(completion_ids)

    rate = 1e-2 if device.startswith("cpu") else 0.0
    options = {"max_staleness": 2, "max_steps": 5, "learning_rate": rate, "per_device_train_batch_size": 4} | options
    trainer = oracle.grpo_trainer(tiny_model(), reward, PROMPTS, tmp_path / "out", device, **RUN | options)
    with trainer, pytest.raises(OnefitError, match="no answer"):
        trainer.train()
    _, rest = run(tiny_model(), tmp_path / "out", device, tmp_path / "out" / f"checkpoint-{steps_done}", **options)
    assert rest == run(tiny_model(), tmp_path / "whole", device, **options)[1][calls_done:]


def test_a_negative_staleness_is_refused(tiny_model, device, tmp_path):
    with pytest.raises(OnefitError, match="max_staleness must be from 0 to 64, not -1"):
        run(tiny_model(), tmp_path, device, max_staleness=-1)
