"""`label_smoothing_factor` against TRL."""

import datasets
import oracle
import pytest
import tiny
import trl
from oracle import IN_ORDER, LAST_GRADIENT, QUIET, TRL_ON_CPU

import onefit

ROWS = oracle.random_rows([40, 9, 33, 17], unlabelled=4)


@pytest.mark.parametrize(("family", "shards"), [("llama", 1), ("gemma2", 1), ("llama3", 2)])
@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
def test_losses_and_gradients(tiny_model, devices, tmp_path, family, shards):
    options = IN_ORDER | LAST_GRADIENT | {"label_smoothing_factor": 0.2}
    options |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    own = {"eval_rows": ROWS, "tensor_parallel_size": shards}
    with oracle.sft_trainer(tiny_model(family), ROWS, tmp_path, devices(shards), **options, **own) as ours:
        evaluation = ours.evaluate()
        ours.train()
    theirs = trl.SFTTrainer(
        oracle.torch_model(tiny_model(family)),
        trl.SFTConfig(tmp_path / "theirs", **TRL_ON_CPU, **QUIET | options),
        train_dataset=datasets.Dataset.from_list(ROWS),
        eval_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper := oracle.GradientKeeper()],
    )
    assert evaluation["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], abs=1e-4)
    theirs.train()
    for name in ("loss", "grad_norm"):
        assert oracle.logged(ours, name)[:2] == pytest.approx(oracle.logged(theirs, name)[:2], abs=1e-4, rel=1e-4)
    oracle.assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing_factor": -0.1}, "must be from 0 to 1"),
        ({"label_smoothing_factor": 1.5}, "must be from 0 to 1"),
        ({"label_smoothing_factor": 0.1, "loss_type": "dft"}, "does not go with"),
    ],
)
def test_bad_values_are_refused(make_sft, options, message):
    with pytest.raises(onefit.OnefitError, match=f"label_smoothing_factor {message}"):
        make_sft(ROWS, **options)
