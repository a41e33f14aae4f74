"""DPO and Online DPO against TRL, and the reference that they start from."""

import logging
import math

import datasets
import oracle
import pytest
import tiny
import torch
import trl
from oracle import IN_ORDER, LAST_GRADIENT, QUIET, TRL_ON_CPU, assert_close, assert_same_gradients, logged
from trl.experimental import online_dpo

import onefit
from onefit import LoraConfig, OnefitError

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, and far too low."},
    {"prompt": "A prompt that is a good deal longer than the others:", "chosen": " yes", "rejected": " no"},
    {"prompt": "2", "chosen": " and two make four", "rejected": " and two make five"},
    {"prompt": "Say", "chosen": " something of use", "rejected": "!"},
    {"prompt": "Last of all", "chosen": ", goodbye", "rejected": " nothing"},
]
PROMPTS = [pair["prompt"] for pair in PAIRS]
ENDING_EARLY = {"generation_kwargs": {"logit_bias": {tiny.END_ID: 3.0}}}


@pytest.fixture(scope="module")
def adapter(tiny_model, tmp_path_factory):
    return oracle.make_adapter(tiny_model(), tmp_path_factory.mktemp("adapter"))


def dpo_trainer(model, output_dir, device, *, lora=None, eval_pairs=None, **options):
    args = onefit.DPOConfig(output_dir, device=device, **({"dtype": "float32"} | QUIET | IN_ORDER | options))
    return onefit.DPOTrainer(model, args=args, train_dataset=PAIRS, eval_dataset=eval_pairs, peft_config=lora)


def online_trainer(model, output_dir, device, *, lora=None, judge=None, reward=oracle.id_sum, **options):
    small = {"dtype": "float32", "max_new_tokens": 12} | ENDING_EARLY
    args = onefit.OnlineDPOConfig(output_dir, device=device, **(small | QUIET | IN_ORDER | options))
    ranking = {"reward_funcs": reward} if judge is None else {"judge": judge}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    return onefit.OnlineDPOTrainer(model, args=args, train_dataset=rows, peft_config=lora, **ranking)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": ["hinge"], "beta": 0.5, "learning_rate": 4e-4},
        *({"loss_type": [loss]} for loss in ("sigmoid_norm", "apo_zero", "apo_down", "bco_pair", "nca_pair")),
        {"loss_type": ["sppo_hard"], "loss_weights": [0.01]},
        {"loss_type": ["ipo"], "beta": 0.5},
        *({"loss_type": [loss], "label_smoothing": 0.2} for loss in ("robust", "exo_pair", "aot", "aot_unpaired")),
        {"loss_type": ["discopop"], "discopop_tau": 0.3},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.3], "max_length": 24},
    ],
    ids=lambda options: "+".join(options.get("loss_type", ["sigmoid"])),
)
def test_dpo_follows_trl(tiny_model, adapter, device, tmp_path, lora, options):
    adapter = adapter if lora else None
    options = LAST_GRADIENT | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2} | options
    with dpo_trainer(oracle.our_model(tiny_model(), adapter), tmp_path, device, **options) as ours:
        ours.train()
    keeper = oracle.GradientKeeper()
    theirs = trl.DPOTrainer(
        oracle.torch_model(tiny_model(), adapter),
        args=trl.DPOConfig(tmp_path / "trl", **TRL_ON_CPU, **options | QUIET | IN_ORDER),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper],
    )
    theirs.train()
    assert logged(ours, "rewards/margins")[1] > 0.01
    # Before the first update every margin is zero but for rounding, which then decides the accuracy.
    oracle.assert_same_logs(ours, theirs, but={"logits/chosen", "logits/rejected", "rewards/accuracies"})
    assert logged(ours, "rewards/accuracies")[1] == pytest.approx(logged(theirs, "rewards/accuracies")[1])
    assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize(
    "options", [{}, {"loss_type": "ipo", "beta": 0.5, "missing_eos_penalty": 3.5, "learning_rate": 2e-4}], ids=str
)
def test_online_dpo_follows_trl_on_the_same_completions(tiny_model, device, tmp_path, lora, options):
    # TRL's reference is the bare base, so the adapter starts with B at zero.
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", deviation=0) if lora else None
    options = LAST_GRADIENT | {"per_device_train_batch_size": 3, "max_new_tokens": 12} | options
    sampled = []

    def id_sum(prompts, completion_ids, **_):
        groups = {prompt: [] for prompt in prompts}
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            groups[prompt].append(ids)
        sampled.append([group[side] for side in (0, 1) for group in groups.values()])
        return oracle.id_sum(completion_ids)

    with online_trainer(oracle.our_model(tiny_model(), adapter), tmp_path, device, reward=id_sum, **options) as ours:
        ours.train()

    class Replay(online_dpo.OnlineDPOTrainer):
        def _generate(self, model, prompts, images=None):
            def padded(rows, side):
                ids = trl.trainer.utils.pad([torch.tensor(row) for row in rows], -1, side)
                return ids.clamp(min=0), (ids >= 0).long()

            prompt_ids = [self.processing_class.encode(prompt) for prompt in prompts]
            return *padded(2 * prompt_ids, "left"), *padded(sampled.pop(0), "right"), None

    keeper = oracle.GradientKeeper()
    theirs = Replay(
        oracle.torch_model(tiny_model(), adapter),
        ref_model=oracle.torch_model(tiny_model()),
        reward_funcs=oracle.id_sum,  # The padding above is token 0, which adds nothing.
        args=online_dpo.OnlineDPOConfig(tmp_path / "trl", **TRL_ON_CPU, **options | QUIET | IN_ORDER),
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper],
    )
    theirs.train()
    with_padding = {f"objective/{name}" for name in ("kl", "entropy", "non_score_reward", "rlhf_reward")}
    oracle.assert_same_logs(ours, theirs, but=with_padding | {"rewards/accuracies"})
    assert abs(logged(ours, "rewards/margins")[1]) > 1e-3
    assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)


@pytest.mark.parametrize("make_trainer", [dpo_trainer, online_trainer])
@pytest.mark.parametrize("start", ["new adapter", "trained adapter", "full"])
def test_the_first_loss_is_ln_2_and_a_resumed_run_keeps_the_reference(
    tiny_model, adapter, device, tmp_path, make_trainer, start
):
    def run(name, checkpoint=None):
        model = oracle.our_model(tiny_model(), adapter if start == "trained adapter" else None)
        lora = LoraConfig(target_modules="all-linear", lora_dropout=0.3) if start == "new adapter" else None
        options = LAST_GRADIENT | {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        with make_trainer(model, tmp_path / name, device, lora=lora, **options) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "loss"), oracle.saved_weights(tmp_path / name / "checkpoint-4")

    losses, weights = run("whole")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-5) != losses[3]
    resumed_losses, resumed_weights = run("resumed", tmp_path / "whole" / "checkpoint-2")
    tolerance = 0 if device.startswith("cpu") else 1e-4
    assert resumed_losses == pytest.approx(losses, abs=tolerance, rel=0)
    assert_close(resumed_weights, weights, tolerance)


@pytest.mark.parametrize("make_trainer", [dpo_trainer, online_trainer])
@pytest.mark.parametrize("share", [True, False])
def test_the_smallest_plan_is_exact_and_gives_the_same_gradient(
    tiny_model, device, tmp_path, monkeypatch, make_trainer, share
):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    options = LAST_GRADIENT | {"share_prompts": share}
    minimum = oracle.planned(make_trainer(tiny_model(), tmp_path, device, **options)).minimum
    with make_trainer(tiny_model(), tmp_path / "tight", device, memory_budget=minimum, **options) as tight:
        tight.train()
        oracle.greedy(tight.llm, [[1, 2]])
        oracle.assert_exact(tight)
    with make_trainer(tiny_model(), tmp_path / "roomy", device, **LAST_GRADIENT) as roomy:
        roomy.train()
    assert_same_gradients(oracle.our_gradients(tmp_path / "tight", 2), oracle.our_gradients(tmp_path / "roomy", 2))


def test_computing_the_reference_ahead_saves_its_memory_and_changes_nothing(tiny_model, device, tmp_path):
    def run(**options):
        with dpo_trainer(tiny_model(), tmp_path, device, eval_pairs=PAIRS[1:], **LAST_GRADIENT, **options) as trainer:
            trainer.train()
            metrics = trainer.evaluate()
            assert trainer.evaluate(PAIRS[1:])["eval_loss"] == pytest.approx(metrics["eval_loss"])
            if options:
                assert trainer.evaluate(PAIRS[:0:-1])["eval_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-5)
            else:
                with pytest.raises(OnefitError, match="precompute_ref_log_probs=False"):
                    trainer.evaluate(PAIRS[2:])
        return oracle.planned(trainer).minimum, metrics["eval_loss"]

    (ahead_bytes, ahead_loss), (held_bytes, held_loss) = run(), run(precompute_ref_log_probs=False)
    start, trained = oracle.torch_model(tiny_model()), oracle.torch_model(tmp_path / "checkpoint-2")
    assert held_bytes - ahead_bytes >= 4 * start.num_parameters()

    def log_ratio(prompt, completion):
        ids = [*(prompt + completion).encode(), tiny.END_ID]
        return (oracle.torch_logprobs(trained, ids) - oracle.torch_logprobs(start, ids))[len(prompt) - 1 :].sum()

    margins = [
        log_ratio(each["prompt"], each["chosen"]) - log_ratio(each["prompt"], each["rejected"]) for each in PAIRS
    ]
    expected = -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins[1:])).mean().item()
    assert [ahead_loss, held_loss] == pytest.approx([expected] * 2, abs=1e-4)


class Fixed(onefit.BasePairwiseJudge):
    """Gives the same verdicts each time."""

    def __init__(self, *verdicts):
        self.verdicts = list(verdicts)

    def judge(self, prompts, completions, shuffle_order=True):
        return self.verdicts


def test_a_pair_with_no_verdict_is_skipped_and_counted(tiny_model, device, tmp_path):
    def by_reward(prompts, **_):
        """The verdicts below as rewards, but with nothing to say of the pairs that they skip."""
        first = [prompts.index(prompt) == index for index, prompt in enumerate(prompts)]
        wants_first = {PROMPTS[0]: False, PROMPTS[3]: True}
        return [float(wants_first[p] == f) if p in wants_first else None for p, f in zip(prompts, first, strict=True)]

    options = oracle.KEEP_GRADIENT | {"per_device_train_batch_size": 5}
    for name, ranking in {"judge": {"judge": Fixed(1, -1, -1, 0, -1)}, "reward": {"reward": by_reward}}.items():
        with online_trainer(tiny_model(), tmp_path / name, device, **ranking, **options) as trainer:
            trainer.train()
        assert logged(trainer, "skipped_pairs") + logged(trainer, "loss") == pytest.approx([0.6, math.log(2)], abs=1e-5)
    assert_same_gradients(oracle.our_gradients(tmp_path / "judge"), oracle.our_gradients(tmp_path / "reward"))


def test_a_judge_that_never_decides_trains_nothing_and_the_run_says_so(tiny_model, device, tmp_path, caplog):
    caplog.set_level(logging.INFO, onefit.__name__)
    with online_trainer(tiny_model(), tmp_path, device, judge=Fixed(*[-1] * 5), max_steps=2) as trainer:
        trainer.train()
    assert logged(trainer, "grad_norm") == [0, 0]
    assert "No group has had any signal" in caplog.text


@pytest.mark.parametrize("verdicts", [[0, 1], [0, 1, 2, 0, 1]])
def test_a_judge_that_returns_nonsense_is_named_and_costs_no_step(tiny_model, device, tmp_path, verdicts):
    judge = Fixed(0, 1, 0, 1, 0)

    class Spoil(onefit.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            judge.verdicts = verdicts

    with online_trainer(tiny_model(), tmp_path, device, judge=judge) as trainer:
        trainer.add_callback(Spoil())
        with pytest.raises(OnefitError, match="judge Fixed"):
            trainer.train()
    assert (tmp_path / "checkpoint-1" / "optimizer.safetensors").exists()


def test_each_epoch_has_its_own_beta(tiny_model, device, tmp_path):
    with online_trainer(tiny_model(), tmp_path, device, beta=[0.1, 0.3], num_train_epochs=3) as trainer:
        trainer.train()
    assert logged(trainer, "beta") == [0.1, 0.3, 0.3]


@pytest.mark.parametrize("limit", ["max_length", "max_model_len"])
def test_new_tokens_that_fill_the_length_are_refused(tiny_model, device, tmp_path, limit):
    with pytest.raises(OnefitError, match=f"max_new_tokens=64 leaves no room .* {limit}=64"):
        online_trainer(tiny_model(), tmp_path, device, max_new_tokens=64, **{limit: 64})


def test_online_dpo_evaluates_and_ranks_checkpoints_by_any_of_its_metrics(tiny_model, device, tmp_path):
    metric = "eval_objective/scores_margin"
    options = QUIET | {"eval_strategy": "steps", "metric_for_best_model": metric, "max_steps": 3, "max_new_tokens": 6}
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    args = onefit.OnlineDPOConfig(tmp_path, device=device, **options)
    with onefit.OnlineDPOTrainer(
        tiny_model(), args=args, reward_funcs=oracle.id_sum, train_dataset=rows, eval_dataset=rows[:3]
    ) as trainer:
        trainer.train()
    assert len(logged(trainer, metric)) == 3
    assert trainer.state.best_metric == max(logged(trainer, metric)) > 0
