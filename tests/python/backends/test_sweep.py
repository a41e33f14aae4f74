"""The sweep: at real widths on a GPU, and a few of its jobs at tiny widths on the CPU.

ONEFIT_SWEEP=FIRST:END chooses the seeds.
"""

import dataclasses
import fcntl
import os
import shutil
from contextlib import contextmanager

import pytest
import sweep
import tiny
import torch
from sweep import Job

ON_GPU = os.environ.get("ONEFIT_TEST_DEVICE", "cpu").startswith("cuda")
TURNS = 3 if ON_GPU else 1  # Each shape has another method in each.
SEEDS = range(*map(int, os.environ.get("ONEFIT_SWEEP", f"0:{len(sweep.SHAPES) * TURNS}").split(":")))

# Attention over a few short rows, and over very ragged ones. Grouped four bits in each kernel of decoding.
FIXED_JOBS = [
    Job(-1, "llama-3.1-8b", 2, "sft", "qlora", 16, (256, 256)),
    Job(-5, "llama-3.2-1b", 2, "generate", "grouped", 16, (9, 40) * 10),
    Job(-4, "qwen3-0.6b", 2, "generate", "grouped", 8, (30, 300, 5)),
    Job(-2, "qwen3-0.6b", 2, "sft", "lora", 16, (2, 1024, 37, 511, 130, 800, 9, 260)),
    Job(-11, "llama-3.2-1b", 2, "sft", "fp8", 16, (2000, 700, 1300)),
    Job(-12, "qwen2-0.5b", 2, "generate", "fp8", 8, (9, 40, 300) * 4),
    # These two seeds have FP8 in files, with blocks.
    Job(-13, "qwen3-0.6b", 2, "sft", "fp8", 16, (900, 70, 1300)),
    Job(-16, "qwen3-0.6b", 2, "generate", "fp8", 8, (9, 40, 300) * 4),
]
JOBS = [Job.draw(seed, narrow=not ON_GPU) for seed in SEEDS] + FIXED_JOBS * ON_GPU

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture
def oracle_turn(tmp_path_factory):
    """torch may need 20 GiB, so of the processes that share a card only two use it at a time."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))

    @contextmanager
    def turn():
        with open(tmp_path_factory.getbasetemp().parent / f"oracle-{worker % 2}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                torch.cuda.empty_cache()

    return turn


def errors(found, exact):
    assert found.keys() == exact.keys()
    return torch.stack([(found[name].to(value.device) - value).norm() for name, value in exact.items()]).cpu()


def test_the_sweep_has_every_family():
    assert {Job.draw(seed).config().model_type for seed in range(len(sweep.SHAPES))} == tiny.MODEL_TYPES


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_a_random_job_equals_transformers_and_peft(job, device, has_bf16, tmp_path, oracle_turn, record_property):
    if job.dtype == "bfloat16" and not has_bf16:
        job = dataclasses.replace(job, dtype="float16")
    trial = sweep.Trial(job, tmp_path, device)
    try:
        trial.write_files()
        torch.cuda.empty_cache()
        ours, compute = sweep.METHODS[job.method](trial)
        with oracle_turn():
            exact = compute(trial.reference(torch.float32))
            names, sizes = list(exact), torch.stack([value.norm() for value in exact.values()]).cpu()
            found = errors(ours, exact)
            dtype = getattr(torch, job.dtype)
            allowed = 1e-4 * sizes if dtype == torch.float32 else 2 * errors(compute(trial.reference(dtype)), exact)
            del exact
    finally:
        shutil.rmtree(tmp_path)

    record_property("share of the tolerance", float(found.norm() / allowed.norm()))
    assert allowed.norm() < 0.5 * sizes.norm(), f"The tolerance would let anything pass: {job!r}"
    assert found.norm() <= allowed.norm(), repr(job)
    # One small tensor could hide in the sum. Its own error varies more, and its gradient may be zero.
    wrong = found > 2 * allowed + 0.01 * allowed.norm()
    if job.rank == 1 and dtype != torch.float32:
        # A token gives A's gradient a single factor. If one token dominates, two errors compare as two random numbers.
        wrong &= torch.tensor(["lora_A" not in name for name in names])
    assert not wrong.any(), ([name for name, each in zip(names, wrong, strict=True) if each], repr(job))
