"""A run that resumes is the run that never stopped, and no failure costs a checkpoint."""

import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import tiny
import torch
from any_trainer import make_trainer
from oracle import logged
from safetensors.torch import load_file, save_file

import onefit
from onefit import LoraConfig, OnefitError

ROWS = oracle.random_rows([12, 30, 7, 21, 16, 9, 25, 5, 14, 11])
LORA = {"r": 4, "lora_dropout": 0.2, "target_modules": "all-linear"}
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
TWO_EPOCHS = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "num_train_epochs": 2}

RESUME = """
import json, sys
from onefit import LoraConfig, SFTConfig, SFTTrainer

model, rows, lora, options, runs = json.load(sys.stdin)
for checkpoint, output_dir in runs:
    args = SFTConfig(output_dir, **options)
    SFTTrainer(model, args, train_dataset=rows, peft_config=lora and LoraConfig(**lora)).train(checkpoint)
"""


def assert_same_run(checkpoint, expected, device):
    """Bit for bit on the CPU. A GPU adds some gradients in an order that varies."""
    tolerance = 0 if device.startswith("cpu") else 2e-2

    def history(folder):
        entries = json.loads((folder / "trainer_state.json").read_text())["log_history"]
        return {(entry["step"], name): value for entry in entries for name, value in entry.items()}

    oracle.assert_close(oracle.saved_weights(checkpoint), oracle.saved_weights(expected), tolerance)
    assert history(checkpoint) == pytest.approx(history(expected), abs=tolerance, rel=tolerance)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def checkpoints(folder):
    return sorted(path.name for path in Path(folder).iterdir() if path.is_dir())


@pytest.mark.parametrize(
    ("lora", "dtype"), [(LORA, "float32"), (None, "float32"), (None, "bfloat16")], ids=["lora", "full", "full-bf16"]
)
def test_sft_resumes_in_a_new_process(tiny_model, device, tmp_path, lora, dtype):
    options = oracle.QUIET | EVERY_STEP | TWO_EPOCHS | {"dtype": dtype, "logging_steps": 3, "learning_rate": 1e-3}
    folder = tiny_model("qwen2")
    whole = tmp_path / "whole"
    with oracle.sft_trainer(folder, ROWS, whole, device, lora=lora and LoraConfig(**lora), **options) as trainer:
        trainer.train()
    runs = [(str(whole / f"checkpoint-{step}"), str(tmp_path / f"from-{step}")) for step in (2, 4, 7)]
    job = json.dumps([str(folder), ROWS, lora, options | {"device": device}, runs])
    subprocess.run([sys.executable, "-c", RESUME], input=job, text=True, check=True)

    assert checkpoints(tmp_path / "from-7") == ["checkpoint-8"]
    assert contents(whole / "checkpoint-7") != contents(whole / "checkpoint-8")
    for _, output_dir in runs:
        assert_same_run(Path(output_dir) / "checkpoint-8", whole / "checkpoint-8", device)


def test_grpo_resumes_with_the_same_rollouts(tiny_model, device, tmp_path):
    def run(name, checkpoint=None):
        prompts = oracle.random_ids([5, 20, 9, 3, 12])
        options = EVERY_STEP | {"lora": LoraConfig(**LORA), "max_steps": 5, "learning_rate": 1e-3}
        with oracle.grpo_trainer(tiny_model(), oracle.id_sum, prompts, tmp_path / name, device, **options) as trainer:
            trainer.train(checkpoint)
        return tmp_path / name / "checkpoint-5"

    expected = run("whole")
    assert_same_run(run("resumed", tmp_path / "whole" / "checkpoint-3"), expected, device)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("sft", {"loss_type": "dft"}),
        ("dpo", {"loss_type": ["exo_pair", "aot", "aot_unpaired", "discopop"], "label_smoothing": 0.1}),
        ("kto", {"loss_type": "apo_zero_unpaired"}),
        ("grpo", {"loss_type": "sapo", "top_entropy_quantile": 0.5, "entropy_coef": 0.1}),
        ("grpo", {"loss_type": "luspo", "importance_sampling_level": "sequence"}),
        ("grpo", {"loss_type": "vespo", "off_policy_mask_threshold": 0.1}),
    ],
    ids=lambda value: str(value["loss_type"]) if isinstance(value, dict) else value,
)
def test_each_loss_resumes(tiny_model, training_options, device, tmp_path, kind, options):
    rows = [{"prompt": ids[:2], "chosen": ids[2:], "rejected": ids[:3]} for ids in oracle.random_ids([5, 9, 6, 8])]
    options = training_options | EVERY_STEP | {"max_steps": 3, "per_device_train_batch_size": 4} | options
    options |= {"learning_rate": 1e-3} | ({"num_generations": 4, "num_iterations": 2} if kind == "grpo" else {})

    def run(name, checkpoint=None):
        given = options | {"output_dir": tmp_path / name, "peft_config": LoraConfig(**LORA)}
        with make_trainer(kind, tiny_model(), ROWS if kind == "sft" else rows, **given) as trainer:
            trainer.train(checkpoint)
        assert min(logged(trainer, "grad_norm")) > 0
        return tmp_path / name / "checkpoint-3"

    expected = run("whole")
    assert_same_run(run("resumed", tmp_path / "whole" / "checkpoint-1"), expected, device)


def test_each_epoch_takes_every_row_once_in_an_order_that_the_seed_decides(tiny_model, device, tmp_path):
    def lengths(**options):
        options |= {"per_device_train_batch_size": 1, "num_train_epochs": 2}
        with oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, **options) as trainer:
            trainer.train()
        return torch.tensor([0, *logged(trainer, "num_tokens")]).diff().tolist()

    order = lengths(seed=1)
    assert sorted(order[:10]) == sorted(order[10:]) == sorted(len(row["input_ids"]) for row in ROWS)
    assert order[:10] != order[10:]
    assert order == lengths(seed=2, data_seed=1) != lengths(seed=2)


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def change_tensors(change):
    def damage(path):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors, max(tensors))
        save_file(tensors, path)

    return damage


def change_fields(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


drop_tensor = change_tensors(lambda tensors, name: tensors.pop(name))
shrink_tensor = change_tensors(lambda tensors, name: tensors.update({name: tensors[name][1:]}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("adapter_model.safetensors", cut_in_half, "cut short"),
        ("adapter_model.safetensors", drop_tensor, "lacks the tensor .*lora_B"),
        ("adapter_config.json", change_fields(r=8), "r=8"),
        ("optimizer.safetensors", cut_in_half, "cut short"),
        ("optimizer.safetensors", shrink_tensor, "exp_avg_sq has the shape"),
        ("optimizer.safetensors", drop_tensor, "55 tensors, but this run has 56"),
        ("optimizer.safetensors", Path.unlink, "no optimizer.safetensors"),
        ("trainer_state.json", cut_in_half, "not valid JSON"),
        ("trainer_state.json", Path.unlink, "not a checkpoint"),
        ("trainer_state.json", change_fields(global_step="two"), "global_step"),
        ("trainer_state.json", change_fields(method="GRPO"), "of GRPO, which SFT cannot resume"),
        ("trainer_state.json", change_fields(onefit_checkpoint_version=3), "version=3"),
        ("trainer_state.json", change_fields(onefit_checkpoint_version=None), "not written by onefit"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(tiny_model, device, tmp_path, file, damage, message):
    options = EVERY_STEP | {"lora": LoraConfig(**LORA), "max_steps": 3}
    with oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, **options) as trainer:
        trainer.train()
        damage(tmp_path / "checkpoint-2" / file)
        files, live = contents(tmp_path), oracle.our_logprobs(trainer.llm, [1, 2, 3])
        with pytest.raises(OnefitError, match=f"checkpoint-2.*{message}"):
            trainer.train(tmp_path / "checkpoint-2")
        assert contents(tmp_path) == files
        assert oracle.our_logprobs(trainer.llm, [1, 2, 3]).equal(live)
        assert trainer.train(tmp_path / "checkpoint-1").global_step == 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_in_half, "model.safetensors is cut short"),
        (lambda path: os.truncate(path, 100), "model.safetensors is cut short"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS"),
        (drop_tensor, "lacks the tensor model.norm.weight"),
        (shrink_tensor, r"model.norm.weight has the shape \[63\]"),
        (change_tensors(lambda tensors, name: tensors.update({name: tensors[name].long()})), "is I64"),
    ],
)
def test_a_damaged_weight_file_is_refused_by_the_constructor(tiny_model, device, tmp_path, damage, message):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    damage(folder / "model.safetensors")
    with pytest.raises(OnefitError, match=message):
        oracle.sft_trainer(folder, ROWS, tmp_path / "out", device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_shards_of_any_float_type_give_the_outputs_of_transformers(tiny_model, device, tmp_path, dtype):
    oracle.torch_model(tiny_model("opt350"), dtype=dtype).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    (ids,) = oracle.random_ids([30])
    with oracle.engine(tmp_path, device, dtype="auto" if device.startswith("cpu") else "float32") as llm:
        oracle.assert_close(oracle.our_logprobs(llm, ids), oracle.torch_logprobs(oracle.torch_model(tmp_path), ids))


def test_a_save_that_fails_leaves_the_earlier_checkpoint_and_nothing_else(tiny_model, device, tmp_path, monkeypatch):
    with oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, save_total_limit=1, **EVERY_STEP) as trainer:

        def fill_the_disk_at_step_three(folder):
            if trainer.state.global_step == 3:
                raise OSError("No space left on device")

        monkeypatch.setattr(trainer.processing_class, "save_pretrained", fill_the_disk_at_step_three)
        with pytest.raises(OnefitError, match="No space left"):
            trainer.train()
        assert checkpoints(tmp_path) == ["checkpoint-2"]
        monkeypatch.undo()
        assert trainer.train(resume_from_checkpoint=True).global_step == 6
    assert checkpoints(tmp_path) == ["checkpoint-6"]


def test_a_gradient_that_is_not_finite_stops_the_run_with_the_weights_untouched(tiny_model, device, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    poison = change_tensors(lambda tensors, _: tensors["model.embed_tokens.weight"][257].fill_(torch.nan))
    poison(folder / "model.safetensors")
    rows = [ROWS[0], {"input_ids": [1, 257, 2], "labels": [1, 257, 2]}]
    options = EVERY_STEP | oracle.IN_ORDER | {"per_device_train_batch_size": 1, "lora": LoraConfig(**LORA)}
    with oracle.sft_trainer(folder, rows, tmp_path / "out", device, **options) as trainer:
        with pytest.raises(OnefitError, match="step 2 is not finite"):
            trainer.train()
        trainer.save_model(tmp_path / "live")
    assert checkpoints(tmp_path / "out") == ["checkpoint-1"]
    oracle.assert_close(oracle.saved_weights(tmp_path / "live"), oracle.saved_weights(tmp_path / "out/checkpoint-1"), 0)


def test_the_best_checkpoint_outlives_the_limit_and_is_loaded_at_the_end(tiny_model, device, tmp_path):
    # Learning random rows by heart makes other random rows less likely.
    options = EVERY_STEP | {"eval_strategy": "steps", "load_best_model_at_end": True, "save_total_limit": 2}
    options |= {"eval_rows": oracle.random_rows([40] * 4, seed=1), "max_steps": 12, "lr_scheduler_type": "constant"}
    with oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, **options) as trainer:
        trainer.train()
        losses = logged(trainer, "eval_loss")
        best = losses.index(min(losses)) + 1
        assert trainer.evaluate()["eval_loss"] == pytest.approx(min(losses), abs=1e-5)
    assert best < 11
    assert set(checkpoints(tmp_path)) == {f"checkpoint-{best}", "checkpoint-12"}
    assert trainer.state.best_model_checkpoint == str(tmp_path / f"checkpoint-{best}")


def test_the_trainer_cannot_be_started_again_from_its_own_callback(tiny_model, device, tmp_path):
    class Again(onefit.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.train()

    trainer = oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device, callbacks=[Again()])
    with trainer, pytest.raises(OnefitError, match="from a callback"):
        trainer.train()


def test_a_full_run_is_refused_at_once_if_its_folder_holds_an_adapter(tiny_model, device, tmp_path):
    oracle.make_adapter(tiny_model(), tmp_path)
    with pytest.raises(OnefitError, match="holds an adapter"):
        oracle.sft_trainer(tiny_model(), ROWS, tmp_path, device)


def test_a_saved_model_stops_at_the_end_token_that_it_was_trained_with(tiny_model, device, tmp_path):
    with oracle.sft_trainer(tiny_model(), [{"text": "abc"}], tmp_path, device, eos_token=tiny.PAD) as trainer:
        trainer.save_model()
    assert oracle.torch_model(tmp_path).generation_config.eos_token_id == [tiny.PAD_ID, tiny.END_ID]


def test_a_models_own_dropout_stays_off_and_the_run_says_so(tiny_model, device, tmp_path, caplog):
    caplog.set_level(logging.INFO, onefit.__name__)
    folder = tiny_model(attention_dropout=0.1)
    with oracle.sft_trainer(folder, ROWS[:2], tmp_path, device, max_steps=1) as trainer:
        loss = trainer.train().training_loss
    assert "attention_dropout (0.1) stays off" in caplog.text
    assert loss == pytest.approx(oracle.torch_loss(oracle.torch_model(folder), ROWS[:2]).item(), abs=1e-4)
