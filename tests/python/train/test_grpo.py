"""GRPO's losses against TRL's on the same rollouts, its reference, shared prompts, tool turns and failures."""

import json
import logging

import datasets
import oracle
import pytest
import tiny
import torch
import trl
from oracle import LAST_GRADIENT, QUIET, TRL_ON_CPU, assert_close, assert_same_gradients, logged

import onefit
from onefit import LoraConfig, OnefitError, _core

PROMPTS = ["one", "a second prompt, which fills a page", "3", "four", "the fifth", "six"]
ENDING_EARLY = {"generation_kwargs": {"logit_bias": {tiny.END_ID: 3.0, tiny.PAD_ID: -100.0}}}
# The second step trains on what the first one sampled, so ratios leave one and some are clipped.
OFF_POLICY = {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.08}
TWO_BATCHES = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return oracle.make_adapter(tiny_model(), tmp_path_factory.mktemp("adapter"))


def length(completion_ids, **_):
    return [None if index == 1 else len(ids) / 4 for index, ids in enumerate(completion_ids)]


def run_both(folder, adapter, device, tmp_path, monkeypatch, **options):
    """Ours samples, and TRL is given the same completions. Returns both trainers and TRL's last gradient."""
    options = {"num_generations": 4, "max_completion_length": 12, "shuffle_dataset": False} | LAST_GRADIENT | options
    sampled = []

    def id_sum(completion_ids, **_):
        sampled.append(completion_ids)
        return oracle.id_sum(completion_ids)

    model = oracle.our_model(folder, adapter)
    with oracle.grpo_trainer(model, [id_sum, length], PROMPTS, tmp_path, device, **ENDING_EARLY, **options) as ours:
        ours.train()

    class Replay(trl.GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            return sampled.pop(0), None

    monkeypatch.setattr(trl.trainer.grpo_trainer, "shuffle_sequence_dict", lambda batch: batch)
    keeper = oracle.GradientKeeper()
    theirs = Replay(
        oracle.torch_model(folder, adapter),
        [oracle.id_sum, length],
        trl.GRPOConfig(tmp_path / "trl", **TRL_ON_CPU, **options | QUIET),
        datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper],
    )
    theirs.train()
    assert not sampled
    return ours, theirs, keeper.gradients


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_each_loss_off_policy_and_with_kl(tiny_model, adapter, device, tmp_path, monkeypatch, loss_type, level):
    options = OFF_POLICY | {"loss_type": loss_type, "importance_sampling_level": level, "beta": 0.3}
    options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    options |= {"epsilon_high": 1.05} if loss_type == "cispo" else {}
    ours, theirs, gradients = run_both(tiny_model(), adapter, device, tmp_path, monkeypatch, **options)
    first, second = logged(ours, "cispo_clip_ratio" if loss_type == "cispo" else "clip_ratio/region_mean")
    assert first == 0 < second < 1
    assert logged(ours, "kl")[1] > 1e-3
    oracle.assert_same_logs(ours, theirs)
    assert_same_gradients(oracle.our_gradients(tmp_path, 2), gradients)


@pytest.mark.parametrize(
    ("family", "lora", "options"),
    [
        ("llama", True, {}),
        ("llama", True, {"loss_type": "cispo"}),
        ("llama", True, {"beta": 0.5, "use_bias_correction_kl": False, "importance_sampling_level": "sequence"}),
        ("llama", True, OFF_POLICY | {"delta": 1.02, "epsilon": 0.5}),
        ("llama", True, {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [0.5, 2.0]}),
        ("llama", True, OFF_POLICY | {"loss_type": "sapo", "sapo_temperature_neg": 3.0, "beta": 0.1}),
        ("llama", True, OFF_POLICY | {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
        ("llama", True, OFF_POLICY | {"loss_type": "vespo", "vespo_k_pos": 1.5, "mask_truncated_completions": True}),
        ("llama", True, OFF_POLICY | {"off_policy_mask_threshold": 0.1}),
        ("llama", True, {"top_entropy_quantile": 0.3, "beta": 0.1} | TWO_BATCHES),
        ("gemma2", False, {"entropy_coef": 0.5, "top_entropy_quantile": 0.6, "temperature": 0.7}),
        ("qwen3", False, {"temperature": 0.7, "scale_rewards": "batch", "beta": 0.1}),
        ("opt350", False, {"scale_rewards": "none", "mask_truncated_completions": True, "loss_type": "grpo"}),
        ("mistral", False, {"per_device_train_batch_size": 2, "steps_per_generation": 4, "max_steps": 6}),
        ("llama3", False, {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "max_steps": 3}),
        ("qwen2", False, OFF_POLICY | {"steps_per_generation": 1, "gradient_accumulation_steps": 3, "max_steps": 2}),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else None,
)
def test_other_options(tiny_model, adapter, device, tmp_path, monkeypatch, family, lora, options):
    ours, theirs, gradients = run_both(
        tiny_model(family), adapter if lora else None, device, tmp_path, monkeypatch, **options
    )
    assert 0 < max(logged(ours, "completions/clipped_ratio")) < 1
    oracle.assert_same_logs(ours, theirs)
    assert_same_gradients(oracle.our_gradients(tmp_path, ours.state.global_step), gradients)


def test_the_adaptive_entropy_bonus_follows_trl_and_resumes(tiny_model, device, tmp_path, monkeypatch):
    options = TWO_BATCHES | {"use_adaptive_entropy": True, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.5}
    options |= {"entropy_target": 10.0, "max_steps": 4, "save_steps": 2, "loss_type": "bnpo"}
    ours, theirs, gradients = run_both(tiny_model(), None, device, tmp_path, monkeypatch, **options)
    assert logged(ours, "entropy_coef") == pytest.approx([0.2, 0.4, 0.5, 0.5])
    oracle.assert_same_logs(ours, theirs)
    assert_same_gradients(oracle.our_gradients(tmp_path, 4), gradients)
    options = LAST_GRADIENT | ENDING_EARLY | options | {"shuffle_dataset": False}
    rewards = [oracle.id_sum, length]
    with oracle.grpo_trainer(tiny_model(), rewards, PROMPTS, tmp_path / "resumed", device, **options) as resumed:
        resumed.train(tmp_path / "checkpoint-2")
    assert logged(resumed, "loss") == pytest.approx(logged(ours, "loss"), abs=0 if device == "cpu" else 1e-4, rel=0)


def test_rollout_func_follows_trl(tiny_model, device, tmp_path, monkeypatch):
    def rollout(prompts, trainer):
        ids = oracle.random_ids(range(3, 3 + len(prompts)), trainer.state.global_step)
        return {
            "prompt_ids": [[index % 2, *prompt.encode()] for index, prompt in enumerate(prompts)],
            "completion_ids": [each + [tiny.END_ID] * (each[0] % 2) for each in ids],
            "logprobs": [[0.0] * (len(each) + each[0] % 2) for each in ids],
            "env_mask": [[int(at != 1) for at in range(len(each) + each[0] % 2)] for each in ids],
            "score": [each[1] / 50 for each in ids],
        }

    def from_rollout(score, **_):
        return score

    options = QUIET | LAST_GRADIENT | {"num_generations": 4, "max_completion_length": 12, "shuffle_dataset": False}
    options |= {"beta": 0.2, "mask_truncated_completions": True}
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    keeper = oracle.GradientKeeper()
    args = trl.GRPOConfig(tmp_path / "trl", **TRL_ON_CPU, **options)
    theirs = trl.GRPOTrainer(str(tiny_model()), from_rollout, args, rows, rollout_func=rollout, callbacks=[keeper])
    theirs.train()

    def train(function, **changes):
        args = onefit.GRPOConfig(tmp_path, device=device, dtype="float32", **options | changes)
        with onefit.GRPOTrainer(tiny_model(), from_rollout, args, rows, rollout_func=function) as trainer:
            trainer.train()
        return trainer

    oracle.assert_same_logs(train(rollout), theirs)
    assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)

    def generating(prompts, trainer):
        outputs = oracle.generate(trainer.llm, [60 * "x" + prompt for prompt in prompts], max_tokens=4)
        ids = [output.outputs[0].token_ids for output in outputs]
        return {
            "prompt_ids": [each.prompt_token_ids for each in outputs],
            "completion_ids": ids,
            "score": list(map(sum, ids)),
        }

    assert logged(train(generating, max_model_len=128, mask_truncated_completions=False), "grad_norm")[0] > 0
    for change, message in (
        ({"score": [1]}, "score has 1 items"),
        ({"completion_ids": [[1] * 90] * 8, "env_mask": None}, "Set a larger max_model_len"),
        ({"env_mask": [[1]] * 8}, "an env_mask of 1"),
        ({"prompt_ids": [[999]] * 8}, "999"),
    ):
        with pytest.raises(OnefitError, match=message):
            train(lambda *given, change=change: rollout(*given) | change)


@pytest.mark.parametrize("family", ["mistral", "opt", "qwen3"])
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "groups cut"])
def test_sharing_the_prompt_changes_no_gradient(tiny_model, device, tmp_path, monkeypatch, family, tight):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    prompts = oracle.random_ids([70, 1, 2, 33])
    options = LAST_GRADIENT | ENDING_EARLY | {"per_device_train_batch_size": 16, "max_completion_length": 30}
    options |= {"lora": LoraConfig(target_modules="all-linear", lora_dropout=0.2), "beta": 0.1}

    def make_trainer(**changes):
        return oracle.grpo_trainer(tiny_model(family), oracle.id_sum, prompts, tmp_path, device, **options, **changes)

    def gradients(trainer):
        with trainer:
            trainer.train()
            trainer.save_merged(tmp_path / "merged")
            oracle.assert_exact(trainer)
        return {name: each.clone() for name, each in oracle.our_gradients(tmp_path, 2).items()}

    shared = make_trainer(memory_budget=oracle.planned(make_trainer()).minimum if tight else None)
    assert not tight or shared.plan.settings["micro_batch_tokens"] == 100
    assert_same_gradients(gradients(shared), gradients(make_trainer(share_prompts=False)))


@pytest.mark.parametrize("start", ["new adapter", "trained adapter", "full"])
def test_the_reference_is_the_start_and_a_resumed_run_is_the_unbroken_one(tiny_model, adapter, device, tmp_path, start):
    def run(name, checkpoint=None):
        model = oracle.our_model(tiny_model(), adapter if start == "trained adapter" else None)
        options = LAST_GRADIENT | OFF_POLICY | {"beta": 0.1, "max_steps": 5, "save_steps": 1}
        lora = LoraConfig(target_modules="all-linear") if start == "new adapter" else None
        with oracle.grpo_trainer(
            model, oracle.id_sum, PROMPTS, tmp_path / name, device, lora=lora, **options
        ) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "kl"), oracle.saved_weights(tmp_path / name / "checkpoint-5")

    kl, weights = run("whole")
    assert kl[0] == pytest.approx(0, abs=1e-7)
    assert min(kl[1:]) > 1e-5
    tolerance = 0 if device.startswith("cpu") else 1e-4
    for step in (2, 3):  # The second lies between two uses of the same rollouts.
        resumed_kl, resumed_weights = run(f"from-{step}", tmp_path / "whole" / f"checkpoint-{step}")
        assert resumed_kl == pytest.approx(kl, abs=tolerance, rel=0)
        assert_close(resumed_weights, weights, tolerance)

    path = tmp_path / "whole" / "checkpoint-3" / "rollouts.json"
    saved = json.loads(path.read_text())
    saved["rollouts"][0]["old"].pop()
    path.write_text(json.dumps(saved))
    with pytest.raises(OnefitError, match=r"rollouts\.json holds rollouts that do not fit"):
        run("damaged", path.parent)


def test_nothing_is_clipped_in_the_step_that_sampled_even_with_dropout(tiny_model, device, tmp_path):
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", lora_dropout=0.5)
    model, options = oracle.our_model(tiny_model(), adapter), OFF_POLICY | {"max_steps": 1}
    with oracle.grpo_trainer(model, oracle.id_sum, PROMPTS, tmp_path, device, **options) as trainer:
        trainer.train()
    assert logged(trainer, "clip_ratio/region_mean") == [0]
    assert logged(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-4


def test_evaluation_measures_held_out_prompts_and_leaves_the_run_alone(tiny_model, device, tmp_path):
    held_out, seen = oracle.random_ids([40, 7, 2], seed=1), []

    def id_sum(prompts, completion_ids, **_):
        seen[:] = zip(prompts, completion_ids, strict=True)
        return oracle.id_sum(completion_ids)

    def run(**options):
        options |= LAST_GRADIENT | {"beta": 0.1}
        with oracle.grpo_trainer(
            tiny_model(), id_sum, oracle.random_ids([5] * 4), tmp_path, device, **options
        ) as trainer:
            trainer.train()
        return trainer

    plain = run()
    trainer = run(
        eval_prompts=held_out,
        eval_strategy="steps",
        eval_steps=1,
        num_generations_eval=2,
        metric_for_best_model="eval_completions/clipped_ratio",
    )
    assert logged(trainer, "grad_norm") == pytest.approx(logged(plain, "grad_norm"), rel=1e-4)
    assert trainer.state.best_metric == max(logged(trainer, "eval_completions/clipped_ratio"))
    assert [prompt for prompt, _ in seen] == [prompt for prompt in held_out for _ in range(2)]

    def logprobs(folder):
        model = oracle.torch_model(folder)
        return torch.cat([oracle.torch_logprobs(model, prompt + ids)[-len(ids) :] for prompt, ids in seen])

    gap = logprobs(tiny_model()) - logprobs(tmp_path / "checkpoint-2")
    assert logged(trainer, "eval_kl")[-1] == pytest.approx((gap.exp() - gap - 1).mean().item(), abs=1e-4)
    assert logged(trainer, "eval_reward")[-1] == pytest.approx(sum(sum(ids) % 7 for _, ids in seen) / 6)


@pytest.mark.parametrize("most_turns", [None, 1])
def test_tool_replies_are_seen_but_not_learned(tiny_model, device, tmp_path, most_turns):
    """Through the engine's own hook, since a random model writes no tool calls."""
    (prompt,), final = oracle.random_ids([20]), []
    replies = [[], [7, 8, 9], [1] * 5, [2] * 60]  # The last leaves no room.

    def tools(rollouts):
        return [replies[each.index] if len(each.turn_starts) < 5 else [] for each in rollouts]

    def reward(rollouts):
        final.extend(rollouts)
        return [[0, 1, 5, 2]]

    options = oracle.KEEP_GRADIENT | {"per_device_train_batch_size": 4, "max_completion_length": 60}
    options |= {"max_tool_calling_iterations": most_turns, "generation_kwargs": {"logit_bias": {tiny.END_ID: 4.5}}}
    with oracle.grpo_trainer(tiny_model(), oracle.id_sum, [prompt], tmp_path, device, **options) as trainer:
        trainer._core.train(_core.Hooks(lambda _, metrics, __: metrics, lambda _: None, reward, tools=tools), "")
    turns = 5 if most_turns is None else 3
    assert [len(each.turn_starts) for each in final] == [1, turns, turns, 1]

    reference, sums, count = oracle.torch_model(tiny_model()), [], 0
    for rollout in final:
        parts = torch.tensor(rollout.tokens).tensor_split(rollout.turn_starts[1:])
        assert all(part.tolist() == replies[rollout.index] for part in parts[1::2])
        own = torch.cat([torch.full((len(part),), turn % 2 == 0) for turn, part in enumerate(parts)])
        sums.append(oracle.torch_logprobs(reference, prompt + rollout.tokens)[-len(own) :][own].sum())
        count += int(own.sum())
    rewards = torch.tensor([0.0, 1, 5, 2])
    (-((rewards - rewards.mean()) / (rewards.std() + 1e-4)) @ torch.stack(sums) / count).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))
    assert logged(trainer, "completions/mean_length") == [count / 4]
    assert logged(trainer, "num_tokens") == [4 * len(prompt) + count]
    assert logged(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-4


@pytest.mark.parametrize("fault", ["raises", "inf"])
def test_a_reward_that_fails_costs_no_step(tiny_model, device, tmp_path, fault):
    failing = False

    def flaky(completion_ids, trainer_state, **_):
        if failing and trainer_state.global_step == 2:
            return [1 / 0] if fault == "raises" else [float("inf")] * len(completion_ids)
        return oracle.id_sum(completion_ids)

    def run(name, resume=None):
        options = {"max_steps": 4, "logging_steps": 4, "learning_rate": 1e-3}
        with oracle.grpo_trainer(tiny_model(), flaky, PROMPTS, tmp_path / name, device, **options) as trainer:
            trainer.train(resume)
        return trainer.state.log_history[0]

    unbroken = run("whole")
    failing = True
    with pytest.raises(OnefitError, match="reward function flaky"):
        run("broken")
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] == ["checkpoint-2"]
    failing = False
    assert run("broken", resume=True) == pytest.approx(unbroken, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("signal", [False, True])
def test_a_run_with_no_signal_says_so(tiny_model, device, tmp_path, caplog, signal):
    def reward(completion_ids, trainer_state, **_):
        return list(range(8)) if signal and trainer_state.global_step == 0 else [1.0] * 8

    caplog.set_level(logging.INFO, onefit.__name__)
    with oracle.grpo_trainer(tiny_model(), reward, PROMPTS, tmp_path, device, max_steps=2) as trainer:
        trainer.train()
    assert ("No group has had any signal" in caplog.text) != signal


def test_prompts_that_the_plan_would_cut_short_are_not_evaluated(tiny_model, device, tmp_path):
    prompts, longer = oracle.random_ids([5, 5]), [{"prompt": list(range(10))}]
    options = {"max_completion_length": 6, "generation_kwargs": {"ignore_eos": True}}
    trainer = oracle.grpo_trainer(tiny_model(), oracle.id_sum, prompts, tmp_path, device, **options)
    with trainer, pytest.raises(OnefitError, match="set max_model_len=16"):
        trainer.evaluate(longer)
    with oracle.grpo_trainer(
        tiny_model(), oracle.id_sum, prompts, tmp_path, device, max_model_len=16, **options
    ) as roomy:
        assert roomy.evaluate(longer)["eval_completions/mean_length"] == 6


def test_a_request_longer_than_the_rollouts_decodes_under_its_own_settings(tiny_model, device, tmp_path):
    (prompt,) = oracle.random_ids([30])
    reference = oracle.torch_model(tiny_model())
    options = {"max_steps": 1, "learning_rate": 0.0}
    with oracle.grpo_trainer(tiny_model(), oracle.id_sum, PROMPTS, tmp_path, device, **options) as trainer:
        trainer.train()
        assert trainer.plan.settings["longest_row"] < 70 < trainer.plan.settings["max_model_len"]
        for count in (4, 40, 4):
            assert oracle.greedy(trainer.llm, [prompt], count) == [oracle.torch_greedy(reference, prompt, count)]
