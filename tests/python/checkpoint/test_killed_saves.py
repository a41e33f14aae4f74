"""After SIGKILL inside a save, a folder is the old one, the new one, or refused with the old files recoverable."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import killed_saves
import oracle
import peft
import pytest
import transformers
from folder_contents import contents, names

import onefit

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def kill_switch(tmp_path_factory):
    library = tmp_path_factory.mktemp("kill_switch") / "kill_switch.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", library, HERE / "kill_switch.cpp"], check=True)
    return library


def make_old(kind, model, folder):
    """It differs from the new save in its weights, its config and its tokenizer."""
    if kind == "checkpoint":
        options = {"lora": onefit.LoraConfig(), "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        with oracle.sft_trainer(model, oracle.random_rows([9]), folder, "cpu", **options) as trainer:
            trainer.train()
    elif kind == "adapter":
        oracle.make_adapter(model, folder)
    else:
        oracle.torch_model(model).save_pretrained(folder, max_shard_size="150KB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, chat_template={"default": "old", "tool_use": "old"})
    tokenizer.add_tokens(["<old>"])
    tokenizer.save_pretrained(folder)
    (folder / "notes.txt").write_text("mine")


def judge_save(kind, model, folder, old, new):
    found = contents(folder)
    if found in (old, new):
        return "old" if found == old else "new"
    with pytest.raises(onefit.OnefitError, match="was interrupted"):
        onefit.AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises((OSError, ValueError)):
        transformers.AutoModelForCausalLM.from_pretrained(folder)
    if kind == "adapter":
        with pytest.raises(ValueError, match="adapter_config"):
            peft.PeftModel.from_pretrained(oracle.torch_model(model), folder, local_files_only=True)
    part = folder / ".onefit-replaced.part"
    others = {name: found[name] for name in ("notes.txt", "README.md") if name in old}
    assert (found | contents(part) if part.exists() else others | contents(folder / ".onefit-replaced")) == old
    return "refused"


def judge_checkpoints(folder, old, new):
    """The earlier run's stay whole, here or in previous-1, and never lie beside the new run's."""
    earlier = {name: contents(old / name) for name in names(old, "checkpoint-*")}
    kept = {path.name: path for path in folder.glob("previous-1/checkpoint-*")}
    here = {path.name: path for path in folder.glob("checkpoint-*")}
    if kept.keys() != earlier.keys():
        assert {name: contents(path) for name, path in (kept | here).items()} == earlier
        assert max(earlier) in here
        return "old"
    assert {name: contents(path) for name, path in kept.items()} == earlier
    for path in here.values():
        assert names(path) == names(new / "checkpoint-2")
        assert onefit._core.last_checkpoint(folder) == here[max(here)]
    return "new" if here else "refused"


@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        ("adapter", 8),
        ("merged", 8),
        *(pytest.param(kind, 50, marks=pytest.mark.long) for kind in ("adapter", "model", "merged", "checkpoint")),
    ],
)
def test_sigkill_inside_a_save(tiny_model, kill_switch, tmp_path, kind, kills):
    model, old, new = tiny_model(), tmp_path / "old", tmp_path / "new"
    make_old(kind, model, old)
    command = [sys.executable, HERE / "killed_saves.py", kind, model, tmp_path, str(kills)]
    subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(kill_switch)}, check=True)

    tokenizer, outcomes = onefit.AutoTokenizer.from_pretrained(model), Counter()
    for folder in tmp_path.glob("killed-*"):
        if kind == "checkpoint":
            outcomes[judge_checkpoints(folder, old, new)] += 1
        else:
            outcomes[judge_save(kind, model, folder, contents(old), contents(new))] += 1
        # The next attempt needs no cleaning up by hand.
        killed_saves.save(kind, model, tokenizer, folder)
        saved = "checkpoint-2" if kind == "checkpoint" else ""
        renamed = {name: data.replace(bytes(folder), bytes(new)) for name, data in contents(folder / saved).items()}
        assert renamed == contents(new / saved)  # A checkpoint's settings name its `output_dir`.
        assert names(folder, ".[!p]*") == []
        shutil.rmtree(folder)
    print(kind, dict(outcomes), "of", (tmp_path / "calls").read_text(), "calls")
    assert outcomes.total() == kills
    assert outcomes.keys() == {"old", "new", "refused"}
