"""A save replaces the one before it as a whole, and harms nothing else."""

import json
import re
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import oracle
import pytest
from folder_contents import contents, names

import onefit
from onefit import LoraConfig, OnefitError
from onefit.cli import main

ROWS = oracle.random_rows([12, 7])
TOKENIZER = ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json"]


@contextmanager
def full_disk(limit):
    """A limit on the size of files stands in for it."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_merged_save_takes_the_place_of_shards_and_of_the_old_tokenizer(make_sft, tiny_model, tmp_path):
    folder = tmp_path / "merged"
    oracle.torch_model(tiny_model()).save_pretrained(folder, max_shard_size="150KB")
    assert len(names(folder, "model-*.safetensors")) == 3
    (folder / "additional_chat_templates").mkdir()
    stale = ["pytorch_model.bin", "tokenizer_config.json", "added_tokens.json", "additional_chat_templates/rag.jinja"]
    stale += ["vocab.json", "merges.txt", "consolidated.safetensors"]
    own = ["README.md", "train.json", "model_backup-00001-of-00002.safetensors", "consolidated_backup.safetensors"]
    for name in stale + own:
        (folder / name).write_text("{}")
    trainer = make_sft(ROWS, peft_config=LoraConfig(), learning_rate=0.05)
    trainer.train()
    trainer.save_merged(folder)
    assert names(folder) == sorted(["config.json", "generation_config.json", "model.safetensors", *TOKENIZER, *own])
    ids = ROWS[0]["input_ids"]
    oracle.assert_close(oracle.torch_logprobs(oracle.torch_model(folder), ids), oracle.our_logprobs(trainer.llm, ids))


def test_an_adapter_is_not_saved_into_the_folder_of_a_whole_model(make_sft, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "other")
    with pytest.raises(OnefitError, match="holds a whole model"):
        make_sft(ROWS, peft_config=LoraConfig()).save_model(folder)
    with pytest.raises(OnefitError, match="holds a whole model"):
        make_sft(ROWS, peft_config=LoraConfig(), output_dir=folder)
    assert contents(folder) == contents(tiny_model())


def test_an_adapter_leaves_the_users_own_files_alone(make_sft, tmp_path):
    trainer = make_sft(ROWS, peft_config=LoraConfig())
    own = {"config.json": b'{"lr": 1}', "vocab.json": b"[]"}
    for name, text in own.items():
        (tmp_path / "out" / name).write_bytes(text)
    for _ in range(2):  # The second save finds a tokenizer to replace.
        trainer.save_model()
        assert contents(tmp_path / "out").items() >= own.items()
    assert isinstance(onefit.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), onefit.PeftModel)


def test_no_save_replaces_the_model_that_it_was_derived_from(tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    adapter = oracle.make_adapter(base, tmp_path / "adapter")
    (tmp_path / "link").symlink_to(base)
    assert main(["merge", "--model", str(adapter), "--output_dir", str(tmp_path / "link")]) != 0
    assert "is the base of this adapter" in capsys.readouterr().err
    with pytest.raises(OnefitError, match="the model that was quantised"):
        onefit.AutoModelForCausalLM.from_pretrained(base, load_in_4bit=True).save_pretrained(base)
    assert contents(base) == contents(tiny_model())


@pytest.mark.parametrize(
    ("limit", "message"), [(1000, "adapter_model.safetensors"), (5000, "Cannot save the tokenizer")]
)
def test_a_full_disk_leaves_the_old_save(make_sft, tiny_model, tmp_path, limit, message):
    """The larger limit lets the weights through, and stops tokenizer.json."""
    folder = oracle.make_adapter(tiny_model(), tmp_path / "adapter")
    old = contents(folder)
    trainer = make_sft(ROWS, peft_config=LoraConfig(r=1, lora_alpha=64))
    with full_disk(limit), pytest.raises(OnefitError, match=f"{message}.*File too large"):
        trainer.save_model(folder)
    assert contents(folder) == old
    assert names(folder) == sorted(old)
    trainer.save_model(folder)
    assert json.loads((folder / "adapter_config.json").read_text())["lora_alpha"] == 64


def test_a_full_disk_leaves_the_old_state_results_and_report(make_sft, tmp_path, caplog):
    trainer, out = make_sft(ROWS), tmp_path / "out"
    metrics = trainer.train().metrics
    writes = [trainer.save_state, lambda: trainer.save_metrics("train", metrics)]
    for write in writes:
        write()
    old, entries = contents(out), names(out)
    for write in writes:
        with full_disk(10), pytest.raises(OnefitError, match=r"Cannot write .*\.json.*File too large"):
            write()
    assert contents(out) == old
    with full_disk(len(old["report.html"]) // 2):
        trainer.train(resume_from_checkpoint=True)
    assert f"Cannot write {out / 'report.html'}" in caplog.text
    assert contents(out)["report.html"] == old["report.html"]
    assert names(out) == entries


def test_a_callback_saves_into_the_working_directory_and_no_link_is_written_through(
    make_sft, tiny_model, tmp_path, monkeypatch
):
    """The folder is laid out as a snapshot in the hub's cache."""
    blobs, here = oracle.make_adapter(tiny_model(), tmp_path / "blobs"), tmp_path / "snapshot"
    old = contents(blobs)
    here.mkdir()
    for name in old:
        (here / name).symlink_to(f"../blobs/{name}")
    monkeypatch.chdir(here)

    class Save(onefit.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            trainer.save_model()

    model = onefit.PeftModel.from_pretrained(tiny_model(), ".", is_trainable=True)
    trainer = make_sft(ROWS, model, output_dir=".", learning_rate=0.05, callbacks=[Save])
    trainer.train()
    trainer.train()
    weights = "adapter_model.safetensors"
    assert contents(blobs) == old
    assert contents(here)[weights] == contents(here / "checkpoint-2")[weights]
    assert contents(here)[weights] != contents(here / "previous-1" / "checkpoint-2")[weights] != old[weights]
    assert names(here, ".*") == []


def test_a_second_save_into_one_folder_is_refused(make_sft, tmp_path, monkeypatch):
    first, second = make_sft(ROWS), make_sft(ROWS)
    monkeypatch.setattr(first.processing_class, "save_pretrained", lambda draft: second.save_model())
    with pytest.raises(OnefitError, match="Another save is writing to"):
        first.save_model()
    assert names(tmp_path / "out") == []


def count_writes():
    return int(re.search(r"syscw: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("gpt_oss", {"intermediate_size": 900, "num_local_experts": 2}), ("gpt2", {"n_inner": 1500})],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transposed_matrices_are_merged_in_large_writes(tiny_model, tmp_path, family, sizes):
    """Each is larger than the buffer, and no multiple of it."""
    folder = tiny_model(family, layers=1, hidden_size=704, **sizes)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    before = count_writes()
    oracle.our_model(folder, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    writes = count_writes() - before
    assert 0 < writes < (tmp_path / "merged" / "model.safetensors").stat().st_size / 2**16
    theirs = oracle.torch_model(folder, adapter).merge_and_unload()
    oracle.assert_close(oracle.torch_model(tmp_path / "merged").state_dict(), theirs.state_dict(), 1e-6)
