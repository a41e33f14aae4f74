"""What scripts read and call on a trainer and a handle works, or gets an error with advice."""

import copy
import json

import numpy as np
import oracle
import pytest
import trl
from any_trainer import make_trainer

import onefit
from onefit import AutoModelForCausalLM, AutoPeftModelForCausalLM, OnefitError

ROWS = oracle.random_rows([5, 9])


def test_each_name_of_trl_is_here_or_says_that_it_is_not():
    names = [name for group in trl._import_structure.values() for name in group]
    lacking = [name for name in [*names, "CPOTrainer", "FastLanguageModel"] if name not in onefit.__all__]
    assert "pack_dataset" in lacking
    for name in lacking:
        with pytest.raises(ImportError, match=rf"onefit has no {name}\. \w"):
            exec(f"from onefit import {name}")
    assert not hasattr(onefit, "anything_else") and all(hasattr(onefit, name) for name in onefit.__all__)


def test_a_trainer_has_its_data_and_an_accelerator(make_sft, capsys):
    trainer = make_sft(ROWS)
    assert trainer.train_dataset is ROWS and trainer.eval_dataset is None and trainer.is_world_process_zero()
    with trainer.accelerator.main_process_first():
        trainer.accelerator.print("a", "b", sep="-")
    assert capsys.readouterr().out == "a-b\n"
    assert trainer.accelerator.unwrap_model(trainer.model) is trainer.model


def test_any_other_attribute_gets_advice(make_sft):
    trainer = make_sft(ROWS)
    for owner, name, advice in (
        (trainer, "optimizer", "Set optim"),
        (trainer, "anything", "training.md"),
        (trainer.accelerator, "num_processes", "data_parallel_size"),
        (trainer.model, "named_parameters", "num_parameters"),
        (trainer.model, "save_pretrained_merged", "merge_and_unload"),
        (trainer.model, "anything", "scripts.md"),
    ):
        with pytest.raises(OnefitError, match=f"no attribute {name}.*{advice}"):
            getattr(owner, name)
        assert not hasattr(owner, name)


def test_what_the_loop_would_never_use_is_refused(make_sft, tiny_model):
    class Weighted(onefit.SFTTrainer):
        def compute_loss(self): ...

    with pytest.raises(OnefitError, match=r"Weighted\.compute_loss would never be used"):
        Weighted(tiny_model(), train_dataset=ROWS)
    trainer = make_sft(ROWS)
    for name in ("train_dataset", "data_collator", "optimizer"):
        with pytest.raises(OnefitError, match=name):
            setattr(trainer, name, None)


@pytest.mark.parametrize("kind", ["sft", "dpo", "grpo"])
def test_each_set_of_a_dict_is_evaluated_under_its_name(kind, tiny_model, training_options, closing):
    def row(text):
        forms = {"sft": {"text": text}, "dpo": {"prompt": "p", "chosen": text, "rejected": "no"}}
        return forms.get(kind, {"prompt": text})

    sets = {"a": [row("one")], "b": [row("two"), row("six")]}
    keeps_reference = {"precompute_ref_log_probs": False} if kind == "dpo" else {}
    trainer = closing(make_trainer(kind, tiny_model(), sets["b"], **training_options, **keeps_reference))
    trainer.train()
    metrics, name = trainer.evaluate(sets), "entropy" if kind == "grpo" else "loss"
    assert metrics[f"eval_a_{name}"] != metrics[f"eval_b_{name}"]
    for key, rows in sets.items():
        assert metrics[f"eval_{key}_{name}"] == pytest.approx(trainer.evaluate(rows)[f"eval_{name}"])
    with pytest.raises(OnefitError, match="The set 'c'"):
        trainer.evaluate({"c": []})


def test_an_adapter_opens_by_itself_and_saves_under_the_usual_keywords(tiny_model, tmp_path, make_sft):
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter")
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, torch_dtype="float32", low_cpu_mem_usage=True)
    model.merge_and_unload().save_pretrained(tmp_path / "merged", safe_serialization=True, max_shard_size="2GB")
    merged, theirs = oracle.torch_model(tmp_path / "merged"), oracle.torch_model(tiny_model(), adapter)
    oracle.assert_close(*(oracle.torch_logprobs(each, [1, 2, 3, 4]) for each in (merged, theirs)))
    assert copy.deepcopy(model).get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()

    model.save_pretrained(tmp_path / "none", is_main_process=False)
    with pytest.raises(OnefitError, match="safe_serialization=False"):
        model.save_pretrained(tmp_path / "none", safe_serialization=False)
    assert not (tmp_path / "none").exists()
    with pytest.raises(OnefitError, match="is_trainable=True"):
        make_sft(ROWS, model)
    assert make_sft(ROWS, AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True)).train().global_step == 2
    with pytest.raises(OnefitError, match="has no adapter_config"):
        AutoPeftModelForCausalLM.from_pretrained(tiny_model())
    with pytest.raises(OnefitError, match="adapter_name='other'"):
        onefit.PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tiny_model()), adapter, adapter_name="other"
        )


def test_metrics_are_asked_for_logged_and_saved_as_scripts_for_transformers_do(make_sft, tmp_path, caplog):
    rows = [{"input_ids": [1, 2, 3]}]
    trainer = make_sft(rows, eval_dataset={"held": rows, "other": [{"input_ids": [4, 5]}]})
    metrics = trainer.evaluate("held", None, "test") | {"data": "rows", "perplexity": np.float32(2)}
    assert metrics["test_loss"] == trainer.evaluate(ignore_keys=["past_key_values"])["eval_held_loss"]
    trainer.log_metrics("test", metrics)
    assert "data rows" in caplog.text and "perplexity 2 " in caplog.text
    trainer.save_metrics("test", metrics)
    trainer.save_metrics("train", {"train_samples": 1})
    trainer.save_metrics("eval", {"alone": 1}, combined=False)
    assert json.loads((tmp_path / "out" / "all_results.json").read_text()) == metrics | {"train_samples": 1}
