"""The examples, run as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"
# With PyTorch hidden, as it is for most users, each process starts seconds sooner.
HIDE_TORCH = "import sys\nsys.modules['torch'] = None\n"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(HIDE_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    def run(name, *flags):
        done = subprocess.run([sys.executable, EXAMPLES / name, *map(str, flags)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def scores(output):
    return map(int, re.search(r"of 12 new \w+: (\d+) before, (\d+) after", output).groups())


def test_demo_shows_each_stage_and_saves_an_adapter(run_example, tiny_model, device, tmp_path):
    done = run_example("demo.py", "--model", tiny_model(), "--device", device, "--steps", 4, "--output-dir", tmp_path)
    assert re.search("The plan.*weights.*Before training.*Training.*After training", done.stdout, re.DOTALL)
    assert "step 4/4" in done.stderr
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 2 * 14


@pytest.mark.long
def test_demo_improves_the_real_model(run_example, real_model, device, tmp_path):
    before, after = scores(
        run_example("demo.py", "--model", real_model, "--device", device, "--output-dir", tmp_path).stdout
    )
    assert after >= max(9, before + 6)


def test_shapes_trains_on_drawn_pictures(run_example, tiny_vlm, device, tmp_path):
    run_example("shapes.py", "--model", tiny_vlm("smolvlm"), "--device", device, "--steps", 1, "--output-dir", tmp_path)
    assert any("connector" in name for name in load_file(tmp_path / "adapter_model.safetensors"))


@pytest.mark.long
def test_shapes_improves_the_real_model(run_example, real_vlm, device, tmp_path):
    done = run_example("shapes.py", "--model", real_vlm, "--device", device, "--output-dir", tmp_path)
    before, after = scores(done.stdout)
    assert after >= max(9, before + 6)


def test_crowd_runs_side_by_side_in_small_arenas(run_example, tiny_model, device):
    lines = run_example("crowd.py", "--tokenizer", tiny_model(), "--device", device, "--steps", 1).stdout.splitlines()
    assert len(lines) == 4
    for line in lines:
        figures = {name: float(value) for name, value in re.findall(r"(loss|entropy|arena) ([\d.]+)", line)}
        assert figures["arena"] <= 128
        # Small random weights spread their belief evenly over 151,665 tokens, and ln 151665 = 11.93.
        assert figures["loss"] == pytest.approx(11.93, abs=0.05)
        assert figures["entropy"] == pytest.approx(11.93, abs=0.05)


def test_second_card_reports_the_true_bytes_on_that_device_alone(run_example, tiny_model):
    folder = tiny_model("llama3")
    done = run_example("second_card.py", "--model", folder, "--device", "cpu:1")
    report = json.loads(done.stdout)
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    assert list(report) == ["cpu:1"]
    assert stored <= report["cpu:1"]["parts"]["weights"] <= 1.1 * stored  # The vocabulary is padded.
    assert f"cpu:1: weights take {report['cpu:1']['parts']['weights'] / 1024:.1f} KiB" in done.stderr
    assert "cpu:0" not in done.stderr


def test_giant_says_what_the_budget_allows_and_what_the_host_held(run_example, tiny_model, device):
    out = run_example("giant.py", "--model", tiny_model(), "--device", device, "--load-in-4bit").stdout
    assert re.search(r"budget_allows_sequences +[1-9].*held at most [1-9]\d* MiB", out, re.DOTALL)


def test_split_keeps_each_device_within_its_plan(run_example, tiny_model, device, tmp_path):
    flags = ("--load-in-4bit", "--device", device, "--generation-device=cpu:1", "--steps=2", "--output-dir", tmp_path)
    usage = re.findall(
        r"(\S+): planned (\S+) MiB, peak (\S+)", run_example("split.py", "--model", tiny_model(), *flags).stdout
    )
    assert len(usage) == 2
    assert all(0 < float(peak) <= float(planned) for _, planned, peak in usage)


def test_judge_runs_trls_script_with_a_ranker(tiny_model, tiny_ranker, tmp_path):
    (tmp_path / "data").mkdir()
    row = json.dumps({"prompt": [{"role": "user", "content": "Hi"}]})
    (tmp_path / "data" / "train.jsonl").write_text(f"{row}\n" * 8)
    flags = (
        "--model",
        tiny_model(),
        "--data",
        tmp_path / "data",
        "--ranker",
        tiny_ranker,
        "--output-dir",
        tmp_path / "out",
    )
    subprocess.run([sys.executable, EXAMPLES / "judge.py", *flags], check=True)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (tiny_model(), tmp_path / "out" / "checkpoint-3")
    )
    assert all((before[name] != after[name]).any() for name in before if "proj" in name)


@pytest.mark.long
@pytest.mark.parametrize(("job", "batch", "metric"), [("grpo", 32, "reward"), ("online-dpo", 16, "objective/scores")])
def test_the_real_model_learns_the_last_word(job, batch, metric, run_example, real_model, device, tmp_path):
    run_example("last_word.py", tmp_path)
    options = {
        "config": EXAMPLES / "last_word.yaml",
        "model_name_or_path": real_model,
        "dataset_name": tmp_path / "train.jsonl",
        "eval_dataset_name": tmp_path / "test.jsonl",
        "per_device_train_batch_size": batch,
        "max_steps": 10,
        "device": device,
        "output_dir": tmp_path,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run([sys.executable, "-m", "onefit", job, *flags], cwd=EXAMPLES.parent, check=True)
    entries = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    before, after = (entry[f"eval_{metric}"] for entry in entries if f"eval_{metric}" in entry)
    assert after > before + 0.4
