"""An `IterableDataset` is read as far as the run needs, in its own order, and a resumed run goes on in it."""

import itertools

import datasets
import oracle
import pytest
from any_trainer import make_trainer

from onefit import OnefitError

FORMS = {
    "sft": lambda ids: {"input_ids": ids, "labels": [-100] * len(ids) if ids[0] % 3 == 0 else ids},
    "dpo": lambda ids: {"prompt": ids[:1], "chosen": ids[1:], "rejected": [1, 2]},
    "kto": lambda ids: {"prompt": ids[:1], "completion": ids[1:], "label": ids[0] % 2 == 0},
    "reward": lambda ids: {"chosen": ids, "rejected": [1, 2]},
    "grpo": lambda ids: {"prompt": ids},
}


def endless(kind):
    for seed in itertools.count():
        yield FORMS[kind](oracle.random_ids([3 + seed % 5], seed)[0])


def stream(kind):
    return datasets.IterableDataset.from_generator(endless, gen_kwargs={"kind": kind})


@pytest.mark.parametrize("kind", FORMS)
def test_an_endless_stream_trains_as_its_list_does_and_resumes(tiny_model, training_options, device, tmp_path, kind):
    def run(name, rows, checkpoint=None, **changes):
        options = training_options | {"output_dir": tmp_path / name, "max_steps": 4, "save_steps": 2} | changes
        options |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 1e-3}
        options |= {"shuffle_dataset": False} if kind == "grpo" else {}
        with make_trainer(kind, tiny_model(), rows, **options) as trainer:
            trainer.train(checkpoint)
        return oracle.logged(trainer, "epoch")[-1], oracle.saved_weights(tmp_path / name / "checkpoint-4")

    epoch, weights = run("stream", stream(kind))
    assert epoch == 1
    listed = list(itertools.islice(endless(kind), 80))
    oracle.assert_close(run("list", listed, **oracle.IN_ORDER)[1], weights)
    resumed = run("resumed", stream(kind), tmp_path / "stream" / "checkpoint-2")[1]
    oracle.assert_close(resumed, weights, 0 if device == "cpu" else 1e-4)


def test_a_stream_is_shuffled_packed_and_evaluated(make_sft):
    def losses(**options):
        trainer = make_sft(stream("sft"), packing=True, max_length=32, shuffle_dataset=True, **options)
        trainer.train()
        assert trainer.state.num_input_tokens_seen > 0.9 * 2 * 8 * 32 and trainer.state.epoch <= 1
        return oracle.logged(trainer, "loss")

    assert losses() == pytest.approx(losses(eval_dataset=stream("sft").take(5), eval_on_start=True), abs=1e-5)
    with pytest.raises(OnefitError, match="Set max_steps"):
        make_sft(stream("sft"), max_steps=-1)
