"""`predict` and `compute_metrics` get what transformers gives after an argmax."""

import numpy as np
import oracle
import pytest
import torch
from any_trainer import make_trainer

from onefit import OnefitError

ROWS = oracle.random_rows([9, 40, 5, 23], unlabelled=3)


def accuracy(evaluation):
    logits, labels = evaluation
    predicted, labels = np.argmax(logits, axis=-1)[:, :-1], labels[:, 1:]
    return {"accuracy": (predicted == labels)[labels != -100].mean(), "eval_rows": torch.tensor(len(labels))}


@pytest.mark.parametrize("shards", [1, 2])
def test_predictions_are_the_likeliest_tokens(tiny_model, make_sft, devices, shards):
    placement = {"device": devices(2), "tensor_parallel_size": 2} if shards > 1 else {}
    roomy = make_sft(ROWS, **placement)
    minimum = max(plan.minimum for plan in roomy.plan.devices.values())
    for trainer in (roomy, make_sft(ROWS, memory_budget=minimum, **placement)):
        predictions, labels, metrics = trainer.predict(ROWS)
        for row, predicted, given in zip(ROWS, predictions.tolist(), labels.tolist(), strict=True):
            padding = [-100] * (40 - len(row["labels"]))
            logits = oracle.torch_logits(oracle.torch_model(tiny_model()), row["input_ids"])
            assert (predicted, given) == (logits.argmax(-1).tolist() + padding, row["labels"] + padding)
        assert metrics["test_loss"] == pytest.approx(trainer.evaluate(ROWS)["eval_loss"])


def test_computed_metrics_are_logged_for_each_set_and_choose_the_best_checkpoint(make_sft):
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "max_steps": 6, "learning_rate": 5e-4}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "seen_accuracy", "greater_is_better": False}
    trainer = make_sft(
        ROWS[:2],
        eval_dataset={"seen": ROWS[:1], "unseen": ROWS[2:]},
        compute_metrics=lambda evaluation: {"accuracy": accuracy(evaluation)["accuracy"]},
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(dim=-1),
        **options,
    )
    trainer.train()
    for name in ("seen", "unseen"):
        expected = oracle.logged(trainer, f"eval_{name}_mean_token_accuracy")
        assert oracle.logged(trainer, f"eval_{name}_accuracy") == pytest.approx(expected)
    first, *_, last = oracle.logged(trainer, "eval_seen_accuracy")
    assert first < last and trainer.state.best_global_step == 2
    trainer.compute_metrics = accuracy
    assert trainer.evaluate(ROWS[:1]).items() >= {"eval_accuracy": first, "eval_rows": 1}.items()


@pytest.mark.parametrize("kind", ["sft", "reward"])
def test_a_dropped_row_keeps_its_place_in_predictions_and_counts_in_no_metric(kind, tiny_model, training_options):
    columns = {"completion": "b"} if kind == "sft" else {"chosen": "b", "rejected": "c"}
    rows = [{"prompt": prompt, **columns} for prompt in ("far too long", "a", "too long as well", "d")]
    options = {"max_length": 6, "compute_metrics": lambda evaluation: {"rows": len(evaluation.label_ids)}}
    with make_trainer(kind, tiny_model(), rows, **training_options | options) as trainer:
        predictions, labels, metrics = trainer.predict(rows)
        trainer.compute_metrics = None
        kept = trainer.predict(rows[1::2])
    np.testing.assert_allclose(predictions[1::2], kept.predictions, atol=1e-5)
    np.testing.assert_array_equal(labels[1::2], kept.label_ids)
    np.testing.assert_array_equal(predictions[::2], -100 if kind == "sft" else np.nan)
    assert (labels[::2] == -100).all() and metrics["test_rows"] == 2


def test_what_needs_logits_or_another_trainer_is_refused(tiny_model, make_sft, training_options):
    with pytest.raises(OnefitError, match=r"may only take argmax\(-1\)"):
        make_sft(ROWS, compute_metrics=accuracy, preprocess_logits_for_metrics=lambda logits, labels: logits[..., :2])
    with pytest.raises(OnefitError, match="must return a dict"):
        make_sft(ROWS, compute_metrics=len).evaluate(ROWS)
    pairs = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    with pytest.raises(OnefitError, match="Only SFTTrainer and RewardTrainer"):
        make_trainer("dpo", tiny_model(), pairs, compute_metrics=accuracy, **training_options)
    with make_trainer("dpo", tiny_model(), pairs, **training_options) as dpo, pytest.raises(OnefitError, match="Only"):
        dpo.compute_metrics = accuracy
