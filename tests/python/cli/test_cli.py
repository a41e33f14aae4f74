"""Every command, against the same job done through Python."""

import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
from paths import MODELS
from safetensors.numpy import load_file

from onefit import LoraConfig, SamplingParams
from onefit.cli import COMMANDS, main

ROWS = [{"prompt": f"Say {word}:", "completion": f" {word}"} for word in ("one", "two", "three", "four")]
REWARDS = "def length(completions, **kwargs):\n    return [len(text) for text in completions]\n"
JUDGES = """
class Picky:
    def __init__(self, skip):
        self.skip = skip

    def judge(self, prompts, completions):
        return [-1] * self.skip + [0] * (len(prompts) - self.skip)
"""


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command line in a folder that has rows.jsonl. Gives what it printed."""
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_command(line, *more, stdin="", status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        returned = main([*line.split(), *map(str, more)])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run_command


@pytest.fixture
def model(tiny_model, device):
    return f"--model_name_or_path {tiny_model()} --device {device} --dtype float32"


def greedy_text(llm, prompt, **options):
    return llm.generate(prompt, SamplingParams(temperature=0, **options))[0].outputs[0].text


def test_reward_then_merge_then_grpo_and_distillation(run, model, tiny_model):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "?"} for row in ROWS]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    run(f"reward {model} --dataset_name pairs.jsonl --use_peft --lora_task_type SEQ_CLS --output_dir critic")
    run("merge --model critic --output_dir merged")
    flags = f"{model} --dataset_name rows.jsonl --max_steps 1 --per_device_train_batch_size 4 --max_completion_length 3"
    rewards = []
    for critic in ("critic", "merged"):
        run(f"grpo {flags} --num_generations 2 --reward_model_name_or_path {critic} --output_dir by-{critic}")
        rewards.append(json.loads(Path(f"by-{critic}/metrics.jsonl").read_text())["reward"])
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-5) != 0
    teacher = f"--teacher_model_name_or_path {tiny_model('qwen3')}"
    assert "teacher" in run(f"distillation {flags} {teacher} --output_dir student").out
    assert Path("student/model.safetensors").exists()
    for job in ("reward", f"distillation --teacher_model_name_or_path {MODELS / 'qwen3-4b'}"):
        plan = json.loads(run(f"plan {job} --model {MODELS / 'qwen3-0.6b'} --target a100-40gb --json").out)
        assert plan["fits"] and plan["settings"]["longest_row"] > 1024


def test_sft_then_merge_then_generate(run, model, make_sft, device):
    flags = "--use_peft --lora-r 4 --lora_dropout 0 --lora_target_modules all-linear --learning-rate 1e-2 --max_steps 3"
    assert "weights" in run(f"sft {model} --dataset_name rows.jsonl --output_dir adapter {flags}").out
    run("merge --model adapter --output_dir merged")

    lora = LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")
    trainer = make_sft(ROWS, peft_config=lora, learning_rate=1e-2, max_steps=3)
    trainer.train()
    for folder in ("adapter", "merged"):
        line = (
            f"generate --model {folder} --device {device} --dtype float32 --temperature 0 --max_tokens 6 --prompt Say"
        )
        assert run(line).out == greedy_text(trainer.llm, "Say", max_tokens=6) + "\n"


def test_a_config_file_gives_options_and_flags_win(run, model):
    config = "dataset-name: rows.jsonl\nlearning_rate: 1e-3\nmax_steps: 9\nsave_steps: 1\neval_strategy: no\n"
    Path("job.yaml").write_text(config, encoding="utf-8-sig", newline="\r\n")
    run(f"sft {model} --config job.yaml --max_steps 2 --logging_steps 1 --output_dir 2024")
    state = json.loads(Path("2024/checkpoint-2/trainer_state.json").read_text())
    assert (state["max_steps"], state["log_history"][0]["learning_rate"]) == (2, 1e-3)


def test_sft_evaluates_and_resumes(run, model, caplog):
    line = (
        f"sft {model} --dataset_name rows.jsonl --eval_dataset_name rows.jsonl --eval_strategy epoch --output_dir out"
    )
    run(line, "--max_steps", 1)
    caplog.clear()
    run(line, "--max_steps", 2, "--resume_from_checkpoint")
    assert re.findall(r"step (\d)/2 .*eval_loss", caplog.text) == ["2"]


def test_sft_reads_a_data_set_folder(run, model):
    Path("data").mkdir()
    Path("rows.jsonl").rename("data/train.jsonl")
    run(f"sft {model} --dataset_name data --max_steps 1 --output_dir out")
    assert Path("out/model.safetensors").exists()


def test_grpo_imports_its_reward_functions(run, model, caplog):
    Path("cli_rewards.py").write_text(REWARDS)
    sizes = (
        "--num_generations 2 --per_device_train_batch_size 4 --max_completion_length 8 --max_steps 2 --logging_steps 1"
    )
    targets = r"--use_peft --lora_target_modules .*\.up_proj"
    run(f"grpo {model} --dataset_name rows.jsonl --reward_funcs cli_rewards.length {sizes} {targets} --output_dir out")
    assert caplog.text.count("rewards/length/mean") == 2
    assert len(load_file("out/adapter_model.safetensors")) == 4


def test_dpo_reads_pairs_and_sums_losses(run, model):
    Path("pairs.csv").write_text("prompt,chosen,rejected\nSky:,blue,green\n")
    losses = "--loss_type sigmoid hinge --loss_weights 1 2"
    run(f"dpo {model} --dataset_name pairs.csv {losses} --max_steps 1 --logging_steps 1")
    first = json.loads(Path("trainer_output/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(math.log(2) + 2, abs=1e-5)


def test_kto_reads_the_labels_of_a_table(run, model):
    Path("rated.csv").write_text("prompt,completion,label\nThe sky is, blue,TRUE\nThe sea is, dry,0\n")
    run(f"kto {model} --dataset_name rated.csv --max_steps 1 --logging_steps 1 --undesirable_weight 3 --output_dir kto")
    first = json.loads(Path("kto/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(1, abs=0.01)


def test_online_dpo_imports_its_judge(run, model):
    Path("cli_judges.py").write_text(JUDGES)
    sizes = "--max_new_tokens 4 --per_device_train_batch_size 4 --max_steps 1 --logging_steps 1 --beta 0.2 0.3"
    run(
        f"online-dpo {model} --dataset_name rows.jsonl --judge cli_judges.Picky {sizes}",
        "--judge_kwargs",
        '{"skip": 1}',
    )
    first = json.loads(Path("trainer_output/metrics.jsonl").read_text().splitlines()[0])
    assert (first["skipped_pairs"], first["beta"]) == (0.25, pytest.approx(0.2))


def test_generate_takes_prompts_as_text(run, model, make_llm):
    llm, line = make_llm(), f"generate {model} --temperature 0 --max-tokens 5"
    expected = [greedy_text(llm, prompt, max_tokens=5) + "\n" for prompt in ("007", "no: [")]
    assert run(line, "--prompt", "007", "no: [").out == "".join(expected)
    assert run(line, stdin="007").out == expected[0]


def test_chat_keeps_the_conversation(run, model, make_llm):
    llm, messages, expected = make_llm(), [{"role": "system", "content": "Hm."}], ""
    for line in ("Hi", "Bye"):
        messages.append({"role": "user", "content": line})
        answer = llm.chat(messages, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0].text
        messages.append({"role": "assistant", "content": answer})
        expected += answer + "\n"
    assert (
        run(f"chat {model} --temperature 0 --max_new_tokens 5 --system_prompt Hm.", stdin="Hi\n\nBye\n").out == expected
    )


def test_plan_prints_the_trainers_plan_and_writes_nothing(run, model, make_sft):
    printed = run(f"plan sft {model} --dataset_name rows.jsonl --output_dir planned --max_steps 2 --json")
    assert not Path("planned").exists()
    assert json.loads(printed.out) == make_sft(ROWS, find_limits=True).plan.to_dict()


@pytest.mark.parametrize(
    "job",
    [
        "sft --use_peft",
        "sft --use_peft --packing",
        "grpo --use_peft",
        "dpo --use_peft",
        *(pytest.param(f"{name} --use_peft", marks=pytest.mark.long) for name in ("kto", "orpo", "rloo")),
        "online-dpo --use_peft --max_length 2048",
        "generate",
        "chat",
    ],
)
def test_plan_needs_only_a_config_and_a_cards_name(job, run, caplog):
    plan = json.loads(run(f"plan {job} --model {MODELS / 'llama-3.1-8b'} --target a100-40gb --json").out)
    [device] = plan["devices"].values()
    assert list(plan) == ["fits", "host", "settings", "estimates", "devices"]
    assert device["parts"]["weights"] == pytest.approx(2 * 8.03e9, rel=0.01)
    assert device["minimum"] <= device["total"] == device["arena"] + device["overhead"] <= 40 * 2**30
    assert (f"assumes {'1,984' if '2048' in job else '1,024'} tokens" in caplog.text) == ("use_peft" in job)


def test_a_plan_that_does_not_fit_is_printed_with_status_1(run):
    printed = run(f"plan grpo --model {MODELS / 'qwen2.5-32b'} --use_peft --target rtx4090 --json", status=1)
    assert json.loads(printed.out)["fits"] is False
    assert "needs" in printed.err


def test_devices_lists_the_cpu_and_the_targets(run):
    assert re.search(r"^cpu.* free of .*a100-40gb", run("devices").out, re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sft --dataset_name rows.jsonl", "--model_name_or_path"),
        ("sft MODEL", "--dataset_name"),
        ("sft MODEL --dataset_name absent.jsonl", "absent.jsonl"),
        ("sft MODEL --dataset_name rows.jsonl --lora_r 4", "--lora_r has no effect without --use_peft"),
        ("sft MODEL --dataset_name rows.jsonl --max_steps few", "max_steps='few'"),
        ("sft MODEL --dataset_name rows.jsonl --load_in_4bit", "peft_config"),
        ("generate MODEL --use_bnb_nested_quant --prompt a", "--load_in_4bit"),
        ("sft MODEL --dataset_name rows.jsonl --eval_strategy epoch", "--eval_dataset_name"),
        ("sft MODEL --dataset_name rows.jsonl --dataset_config en", "--dataset_config has no effect"),
        ("sft MODEL --config absent.yaml", "absent.yaml"),
        ("sft MODEL --config typo.yaml", "Did you mean max_steps?"),
        ("grpo MODEL --dataset_name rows.jsonl", "--reward_funcs"),
        ("grpo MODEL --dataset_name rows.jsonl --reward_funcs nowhere.length", "nowhere"),
        ("generate MODEL --prompt a --top_p 2", "top_p"),
        ("merge MODEL --output_dir out", "is not an adapter"),
        ("plan generate MODEL --target abacus", "abacus"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(line, message, run, model):
    Path("typo.yaml").write_text("max_step: 1")
    printed = run(line.replace("MODEL", model), status=2)
    assert printed.out == ""
    assert message in printed.err.splitlines()[-1]


@pytest.mark.parametrize("command", [*COMMANDS, "plan", "plan grpo"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: onefit {command}")


def test_a_job_runs_without_torch(run, model):
    line = f"sft {model} --dataset_name rows.jsonl --max_steps 1 --output_dir out"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "onefit", *line.split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    imported = {entry.rpartition("|")[2].strip() for entry in done.stderr.splitlines()}
    assert "transformers" in imported
    assert not any(name.startswith("torch.") for name in imported)
    assert Path("out/model.safetensors").exists()


def test_importing_the_package_imports_no_other_package():
    code = "import sys; known = set(sys.modules); import onefit; print(*set(sys.modules) - known)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"onefit"}


def test_a_flag_wins_over_the_file_under_any_spelling(run, tiny_model):
    Path("cli_rewards.py").write_text(REWARDS)
    Path("job.yaml").write_text(
        "model_name_or_path: absent\nreward_funcs: cli_rewards.length\nrun_name: 2024\nuse_peft: true"
    )
    line = f"plan grpo --config job.yaml --model {tiny_model()} --device cpu --max_completion_length 4 --json"
    assert "adapter" in run(line).out
    assert "adapter" not in run(line, "--no_use_peft", "--no_remove_unused_columns").out


def test_an_old_driver_gets_one_sentence(tiny_model, tmp_path, monkeypatch):
    source = Path(__file__).with_name("old_driver.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    command = [sys.executable, "-m", "onefit", "generate", f"--model={tiny_model()}", "--prompt=a", "--max_tokens=1"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == (
        "onefit: error: The NVIDIA driver supports CUDA 12, and onefit needs 13: update it to 580 or later, "
        'or set device="cpu".\n'
    )
    subprocess.run([*command, "--device=cpu"], check=True)


def test_a_config_file_as_people_save_it(run, model):
    Path("saved.yaml").write_bytes(b"\xef\xbb\xbf\r\nMax_Tokens: 3\r\n\r\nTEMPERATURE: 0\r\n")
    saved = run(f"generate {model} --prompt a --config saved.yaml")
    assert saved == run(f"generate {model} --prompt a --max_tokens 3 --temperature 0")
