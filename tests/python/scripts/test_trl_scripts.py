"""The scripts and the README of the installed TRL run with only their imports, model and data changed."""

import importlib.metadata
import importlib.util
import json
import re
import shlex
import sys
from pathlib import Path

import oracle
import peft
import pytest
import tiny
import torch
import transformers
import trl

QUESTION = [{"role": "user", "content": "2+2?"}]
RIGHT, WRONG = ([*QUESTION, {"role": "assistant", "content": text}] for text in ("4", "five"))
ROWS = {
    "sft": {"messages": RIGHT},
    "dpo": {"chosen": RIGHT, "rejected": WRONG},
    "kto": {"prompt": QUESTION, "completion": RIGHT[1:], "label": True},
    "reward": {"chosen": RIGHT, "rejected": WRONG},
    "grpo": {"prompt": QUESTION, "solution": "$4$"},
}
GRPO_FLAGS = "--reward_funcs think_format_reward oracle.id_sum --num_generations 2 --max_completion_length 6"


def run(source, name):
    """Only `trl.rewards` stays TRL's."""
    source = re.sub(r"\bfrom trl import\b", "from onefit import", source)
    assert set(re.findall(r"^\s*(?:from|import) (trl\S*)", source, re.MULTILINE)) <= {"trl.rewards"}
    exec(compile(source, name, "exec"), {"__name__": "__main__"})


def assert_trained(model, saved):
    """PEFT or transformers loads it, and it predicts otherwise than its base."""
    trained = (
        oracle.torch_model(model, saved) if (saved / "adapter_config.json").exists() else oracle.torch_model(saved)
    )
    before, after = (oracle.torch_logprobs(each, [1, 2, 3, 4]) for each in (oracle.torch_model(model), trained))
    assert after.isfinite().all() and not after.equal(before)


def assert_ranks(classifier):
    """The pair that it was trained on."""
    chats = (tiny.make_tokenizer().apply_chat_template(each)["input_ids"] for each in (RIGHT, WRONG))
    right, wrong = (classifier(torch.tensor([ids])).logits for ids in chats)
    assert right > wrong


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run_script(kind, flags, monkeypatch):
    path = Path(trl.__file__).parent / "scripts" / f"{kind}.py"
    monkeypatch.setattr(sys, "argv", [path.name, *flags])
    run(path.read_text(), path.name)


@pytest.mark.parametrize(("kind", "example"), [("sft", 0), ("sft", 1), ("dpo", 0), ("dpo", 1), ("kto", 0), ("kto", 1)])
def test_a_script_runs_with_the_flags_that_it_shows(kind, example, tiny_model, data_folder, monkeypatch, device):
    source = (Path(trl.__file__).parent / "scripts" / f"{kind}.py").read_text()
    command = re.findall(r"```bash\n(.*?)```", source, re.DOTALL)[example].replace("\\\n", "")
    flags = [flag for flag in shlex.split(command)[2:] if flag != "--push_to_hub"]
    data = data_folder("rows", train=[ROWS[kind]] * 4, test=[ROWS[kind]])
    flags += ["--model_name_or_path", str(tiny_model()), "--dataset_name", data, "--max_steps", "2", "--device", device]
    run_script(kind, [*flags, "--eval_strategy", "steps"], monkeypatch)
    saved = Path(re.search(r"--output_dir[ =](\S+)", command)[1])
    assert (saved / "adapter_config.json").exists() == ("--use_peft" in flags)
    assert "eval_loss" in (saved / "metrics.jsonl").read_text()
    assert_trained(tiny_model(), saved)


@pytest.mark.parametrize("kind", ["grpo", "rloo"])
def test_an_online_script_runs_qlora_on_a_mixture_from_a_config_file(
    kind, tiny_model, data_folder, monkeypatch, capsys
):
    parts = [{"path": data_folder(name, train=[ROWS["grpo"]] * 2)} for name in ("a", "b")]
    config = {"model_name_or_path": str(tiny_model()), "datasets": parts, "load_in_4bit": True, "use_peft": True}
    Path("run.yaml").write_text(json.dumps(config | {"lora_r": 4, "max_steps": 2, "learning_rate": "1e-3"}))
    run_script(kind, ["--config", "run.yaml", "--output_dir", "out", *GRPO_FLAGS.split()], monkeypatch)
    adapter = json.loads(Path("out/adapter_config.json").read_text())
    assert (adapter["r"], adapter["auto_mapping"]["quantization_config"]["bnb_4bit_quant_type"]) == (4, "nf4")
    assert "Model saved to out" in capsys.readouterr().out
    assert_trained(tiny_model(), Path("out"))


def test_the_reward_script_runs_lora_on_a_stream(tiny_model, data_folder, monkeypatch):
    flags = f"--model_name_or_path {tiny_model()} --dataset_name {data_folder('rows', train=[ROWS['reward']] * 4)}"
    flags += (
        " --dataset_streaming --max_steps 5 --learning_rate 0.01 --use_peft --lora_task_type SEQ_CLS --output_dir out"
    )
    run_script("reward", flags.split(), monkeypatch)
    assert_ranks(peft.AutoPeftModelForSequenceClassification.from_pretrained("out", num_labels=1))


def test_the_distillation_script_runs(tiny_model, data_folder, monkeypatch):
    flags = f"--model_name_or_path {tiny_model()} --teacher_model_name_or_path {tiny_model('qwen3')} --output_dir out"
    flags += f" --dataset_name {data_folder('rows', train=[ROWS['grpo']] * 8)} --max_completion_length 6"
    run_script("distillation", flags.split(), monkeypatch)
    assert_trained(tiny_model(), Path("out"))


@pytest.mark.parametrize("kind", ROWS)
def test_a_snippet_of_the_readme_runs(kind, tiny_model, data_folder):
    snippets = re.findall(r"```python\n(.*?)```", importlib.metadata.distribution("trl").read_text("METADATA"), re.S)
    [source] = [each for each in snippets if f"{kind}trainer(" in each.lower()]
    model = tiny_model(max_position_embeddings=2048)
    source = re.sub(r'"Qwen/.*?"', repr(str(model)), source)
    source = re.sub(r'"trl-lib/.*?"', repr(data_folder("rows", train=[ROWS[kind]])), source)
    if importlib.util.find_spec("math_verify") is None:  # TRL's accuracy_reward needs it.
        source = source.replace("import accuracy_reward", "import think_format_reward as accuracy_reward")
    run(source, "README")
    saved = Path("trainer_output/checkpoint-3")
    if kind == "grpo":  # A random model earns no reward, and so has nothing to learn.
        assert oracle.saved_weights(saved).keys() == oracle.saved_weights(model).keys()
    elif kind == "reward":
        assert_ranks(transformers.AutoModelForSequenceClassification.from_pretrained(saved))
    else:
        assert_trained(model, saved)
