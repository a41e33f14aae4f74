"""A plan is made for the lengths that were asked for, and each remedy that a refusal names works."""

import json
import os
import re
import shlex
import subprocess
import sys

import oracle
import pytest
from paths import MODELS

from onefit import DoesNotFit, LoraConfig, SamplingParams
from onefit.cli import main

LLAMA = f"--model {MODELS / 'llama-3.1-8b'} --use_peft --target rtx4090"
QWEN = f"--model {MODELS / 'qwen2.5-32b'}"


@pytest.fixture
def plan(capsys):
    """Gives the plan's settings, and the remedies if it does not fit."""

    def run(line):
        status = main(["plan", *shlex.split(line), "--json"])
        printed = capsys.readouterr()
        assert status in (0, 1), printed.err
        found = json.loads(printed.out)
        assert found["fits"] == (status == 0)
        return found["settings"], None if found["fits"] else re.findall(r"^  (.*) \(needs", printed.err, re.MULTILINE)

    return run


def write_rows(path, lengths):
    rows = [{"input_ids": [1] * size, "labels": [-100] * (size // 2) + [1] * (size - size // 2)} for size in lengths]
    path.write_text("\n".join(map(json.dumps, rows)))
    return f"--dataset_name {path}"


@pytest.mark.parametrize(
    ("job", "longest"),
    [
        ("sft --max_length 32768", 32768),
        ("sft --max_model_len 9000", 9000),
        ("sft", 1024),
        ("dpo --max_length 8192", 8192),
        ("grpo --max_prompt_length 4096 --max_completion_length 100", 4196),
        ("online-dpo --max_length 4096", 4096),
    ],
)
def test_with_no_data_the_plan_is_for_the_longest_row_allowed(job, longest, plan):
    assert plan(f"{job} {LLAMA}")[0]["longest_row"] == longest


def test_the_longest_row_that_a_budget_allows_is_exact_whatever_the_data(plan, tmp_path):
    line, path = f"sft {LLAMA}", tmp_path / "rows.jsonl"
    longest = plan(line)[0]["budget_allows_row_tokens"]
    for lengths in ([30], [30, 200, 77] * 8, [longest, *[20] * 15], [longest + 1]):
        settings, remedies = plan(f"{line} {write_rows(path, lengths)}")
        assert settings["budget_allows_row_tokens"] == longest
        assert (remedies is None) == (max(lengths) <= longest)


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_a_row_that_is_too_long_for_the_card_gets_a_max_length(method, plan, tmp_path):
    path = tmp_path / "rows.jsonl"
    write_rows(path, [100_000, *[20] * 15])
    if method == "dpo":
        path.write_text(json.dumps({"prompt": [1] * 9, "chosen": [2] * 100_000, "rejected": [3] * 90_000}))
    line = f"{method} {LLAMA} --dataset_name {path}"
    settings, remedies = plan(line)
    [offered] = [int(each.split()[1]) for each in remedies if each.startswith("--max_length")]
    assert 0.875 * settings["budget_allows_row_tokens"] < offered <= settings["budget_allows_row_tokens"]
    assert plan(f"{line} --max_length {offered}")[1] is None


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            f"sft {QWEN} --target h100 --device {','.join(f'cuda:{index}' for index in range(8))}",
            r"--tensor_parallel_size 8",
        ),
        (
            f"serve {QWEN} --target rtx4090 --max_model_len 32768",
            r"--load_in_4bit --use_bnb_nested_quant --max_model_len \d+",
        ),
        (f"sft {LLAMA} --memory_budget 10GiB", r"--memory_budget \d+MiB"),
        (f"sft {LLAMA} --memory_budget 14GiB", r"--quantization fp8"),
        (f"serve --model {MODELS / 'llama-3.1-8b'} --target rtx4090 --max_model_len 90000", r"--kv_cache_dtype fp8"),
        (
            f"serve {QWEN} --target rtx4090 --max_model_len 32768",
            r"--load_in_4bit --use_bnb_nested_quant --kv_cache_dtype fp8",
        ),
    ],
    ids=["eight cards", "one 4090", "a budget", "FP8 weights", "an FP8 cache", "four bits and an FP8 cache"],
)
def test_remedies_are_flags_that_fit(line, expected, plan):
    _, remedies = plan(line)
    assert any(re.fullmatch(expected, each) for each in remedies), remedies
    for remedy in remedies:
        assert plan(f"{line} {remedy}")[1] is None, remedy


def test_in_python_they_are_options(tmp_path):
    options = {"target": "rtx4090", "max_model_len": 32768, "dtype": "auto"}
    with pytest.raises(DoesNotFit, match=r"BitsAndBytesConfig\(load_in_4bit=True.*\) with max_model_len=\d+"):
        oracle.engine(MODELS / "qwen2.5-32b", None, **options)


@pytest.mark.parametrize("method", ["sft", "grpo", "grpo on two devices"])
def test_a_trainers_llm_goes_as_far_as_the_memory_of_training(method, tiny_model, tmp_path):
    options = {"lora": LoraConfig(), "max_steps": 2, "learning_rate": 0}
    if method == "sft":
        trainer = oracle.sft_trainer(
            tiny_model(), oracle.random_rows([8] * 8), tmp_path, "cpu", max_length=8, **options
        )
    else:
        options |= {"max_completion_length": 4, "generation_device": None if method == "grpo" else "cpu:1"}
        trainer = oracle.grpo_trainer(tiny_model(), oracle.id_sum, [[1, 2], [3, 4]], tmp_path, "cpu", **options)
    params = SamplingParams(max_tokens=100, temperature=0, ignore_eos=True)
    with trainer, oracle.engine(tiny_model(), "cpu") as alone:
        expected = alone.generate([[5, 6, 7]], params)[0].outputs[0].token_ids
        for _ in range(2):
            assert trainer.llm.generate([[5, 6, 7]], params)[0].outputs[0].token_ids == expected
            trainer.train()
        assert len(expected) == 100
        for name, usage in trainer.memory().items():
            assert usage["peak"] <= usage["arena"] == trainer.plan.devices[name].arena


@pytest.mark.parametrize("code", ["raise RuntimeError('broken')", "raise SystemExit(1)", "raise SystemExit('no key')"])
def test_status_1_is_only_for_a_job_that_does_not_fit(code, tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "failing_rewards.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["plan", "grpo", f"--model={tiny_model()}", "--reward_funcs=failing_rewards.score"]) == 2
    assert "failing_rewards.py" in capsys.readouterr().err


def test_an_unknown_flag_gets_its_equivalent(capsys):
    assert main(["generate", "--stop-strings", "a"]) == 2
    assert capsys.readouterr().err.endswith("no option stop_strings. Use stop.\n")


def test_a_dry_run_in_an_ascii_locale(tiny_model, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Gr\u00fc\u00dfe:", "completion": " hi"}))
    command = [sys.executable, "-m", "onefit", "sft", f"--model={tiny_model()}", "--dataset_name=rows.jsonl"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run([*command, "--dry-run"], cwd=tmp_path, env=ascii_only, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert rb"Gr\xfc\xdfe:[[ hi" in done.stdout
