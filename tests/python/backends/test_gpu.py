"""What only a GPU can show. The driver's own figures, read through NVML, are the oracle for memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import torch
from oracle import flat
from packing import quantised, with_weights
from paths import MODELS

import onefit

pytestmark = pytest.mark.skipif(os.environ.get("ONEFIT_TEST_DEVICE") != "cuda:0", reason="needs a GPU")

MIB = 2**20

WATCHED_RUN = """
import json, os, random, sys, pynvml, onefit

model, method, out = sys.argv[1:]
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(0)
held = []

class Watch(onefit.TrainerCallback):
    def on_step_begin(self, *arguments, **keywords):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        held.append(sum(each.usedGpuMemory for each in processes if each.pid == os.getpid()))

random.seed(0)
rows = [random.choices(range(30000), k=int(2 ** random.uniform(2, 10))) for _ in range(100)]
options = dict(output_dir=out, load_format="dummy", max_steps=12, save_steps=6, callbacks=[Watch()])
options["peft_config"] = onefit.LoraConfig(r=16, target_modules="all-linear")
if method == "sft":
    trainer = onefit.SFTTrainer(model, train_dataset=[{"input_ids": row} for row in rows], **options)
elif method == "dpo":
    pairs = [{"prompt": row, "chosen": row[:50], "rejected": row[-30:]} for row in rows]
    trainer = onefit.DPOTrainer(model, train_dataset=pairs, **options)
else:
    reward = lambda completion_ids, **columns: [sum(ids) % 7 for ids in completion_ids]
    options |= dict(per_device_train_batch_size=16, max_completion_length=24, top_p=0.9, beta=0.1, num_iterations=2)
    trainer = onefit.GRPOTrainer(model, reward, train_dataset=[{"prompt": row} for row in rows], **options)
trainer.train()
trainer.llm.generate([row[:100] for row in rows])
Watch().on_step_begin()
report = trainer.memory()["cuda:0"]
trainer.close()
Watch().on_step_begin()
print(json.dumps([trainer.plan.to_dict()["devices"]["cuda:0"], report, held]))
"""

ON_CARD_ONE = """
import ctypes, sys, threading, onefit

def work():
    rows = [{"input_ids": list(range(40))}] * 4
    options = dict(output_dir=sys.argv[2], device="cuda:1", max_steps=2, save_steps=1, max_model_len=64)
    with onefit.SFTTrainer(sys.argv[1], train_dataset=rows, eval_dataset=rows, **options) as trainer:
        trainer.train()
        trainer.evaluate()
        trainer.train(resume_from_checkpoint=sys.argv[2] + "/checkpoint-1")
        run(lambda: trainer.llm.generate([[1, 2, 3]]))
        print(*trainer.memory())

def run(job):
    def checked():
        job()
        # CUDA's runtime leaves a context on any thread where it had to pick a device by default.
        context = ctypes.c_void_p()
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
        print(context.value)
    thread = threading.Thread(target=checked)
    thread.start()
    thread.join()

run(work)
"""

ON_BOTH_CARDS = """
import ctypes, json, sys, onefit

model, out, kind = sys.argv[1:]
options = dict(output_dir=out, device="cuda:0", generation_device="cuda:1", dtype="float32", max_steps=3)
options |= dict(logging_steps=1, learning_rate=1e-2, max_completion_length=8, max_model_len=64)
options["peft_config"] = onefit.LoraConfig(target_modules="all-linear") if kind == "lora" else None
reward = lambda completion_ids, **columns: [sum(ids) for ids in completion_ids]
with onefit.GRPOTrainer(model, reward, train_dataset=[{"prompt": [5, 6, 7]}] * 4, **options) as trainer:
    trainer.train()
    trainer.save_model(out + "/trained")
gaps = [entry["sampling/sampling_logp_difference/max"] for entry in trainer.state.log_history[:3]]
print(json.dumps([gaps, ctypes.c_size_t.in_dll(ctypes.CDLL(None), "peer_bytes").value]))
"""


ONE_STEP = """
import json, sys, onefit

model, out, rows, options = *sys.argv[1:3], *map(json.loads, sys.argv[3:])
trainer = onefit.SFTTrainer(model, train_dataset=rows, output_dir=out, device="cuda:0", **options)
print("planned")
trainer.train()
"""


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def python(script, *arguments, **environment):
    done = run_python(script, *arguments, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("model", "method"), [("llama-3.2-1b", "sft"), ("qwen2-0.5b", "grpo"), ("qwen2-0.5b", "dpo")])
def test_the_driver_sees_the_planned_total_and_it_does_not_move(tmp_path, model, method):
    plan, report, (*held, after_closing) = json.loads(python(WATCHED_RUN, MODELS / model, method, tmp_path))
    print("MiB planned", plan["total"] / MIB, "held", [each / MIB for each in held], "closed", after_closing / MIB)
    assert abs(held[0] - plan["total"]) <= max(0.02 * plan["total"], 128 * MIB)
    assert set(held) == {report["arena"] + report["overhead"]}
    assert after_closing <= report["overhead"]


def compile_shim(name, folder):
    shim = folder / f"{name}.so"
    subprocess.run(["c++", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name(f"{name}.cpp")], check=True)
    return str(shim)


@pytest.fixture(params=["bfloat16", "float16"])
def half(request, has_bf16):
    if request.param == "bfloat16" and not has_bf16:
        pytest.skip("needs bf16")
    return request.param


@pytest.fixture
def two_cards(tmp_path):
    return compile_shim("two_cards", tmp_path)


def test_a_card_without_virtual_memory_is_refused_at_planning(tiny_model, tmp_path):
    job = (tiny_model(), tmp_path, json.dumps(oracle.random_rows([8])), "{}")
    done = run_python(ONE_STEP, *job, LD_PRELOAD=compile_shim("odd_gpu", tmp_path), NO_VIRTUAL_MEMORY="1")
    assert "lacks CUDA's virtual memory management" in done.stderr
    assert "planned" not in done.stdout


def test_only_the_named_card_is_touched(tiny_model, tmp_path, two_cards):
    assert python(ON_CARD_ONE, tiny_model(), tmp_path, LD_PRELOAD=two_cards).split() == ["None", "cuda:1", "None"]


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_what_was_trained_crosses_from_card_to_card(tiny_model, tmp_path, two_cards, kind):
    printed = python(ON_BOTH_CARDS, tiny_model(), tmp_path, kind, LD_PRELOAD=two_cards, CARD_ZERO_TOO="1")
    gaps, copied = json.loads(printed)
    trained = sum(tensor.nbytes for tensor in oracle.saved_weights(tmp_path / "trained").values())
    assert copied == 3 * trained
    assert len(gaps) == 3
    assert max(gaps) < 1e-4


@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("llama", 4),
        ("qwen2", 2),
        ("qwen3", 2),
        ("mistral", 4),
        ("opt", 4),
        ("gemma2", 2),
        ("gemma3", 2),
        ("phi3", 2),
        ("gpt2", 4),
    ],
)
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "base"])
def test_tuned_decoding_errs_at_most_twice_as_much_as_transformers(tiny_model, tmp_path, family, heads, lora, half):
    """Shapes that the tensor-core kernels take, in a batch that shrinks through every kind of step."""
    shape = {"hidden_size": 256, "num_attention_heads": heads}
    if family not in ("opt", "gpt2"):
        shape |= {
            "intermediate_size": 384,
            "num_key_value_heads": heads // 2,
            "head_dim": 256 if family == "gemma3" else 256 // heads,
        }
    folder = tiny_model(family, **shape)
    adapter = oracle.make_adapter(folder, tmp_path) if lora else None
    model = oracle.our_model(folder, adapter)
    with oracle.engine(model, "cuda:0", dtype=half, max_num_seqs=12, max_num_batched_tokens=128) as llm:
        prompts = oracle.random_ids([3 + 17 * i for i in range(12)])
        params = [{"max_tokens": 5 * count, "seed": count, "logprobs": 0, "ignore_eos": True} for count in range(1, 13)]
        outputs = llm.generate(prompts, [onefit.SamplingParams(**each) for each in params])

    def reference(dtype):
        model = oracle.torch_model(folder, adapter, dtype)
        rows = [(output.prompt_token_ids, output.outputs[0].token_ids) for output in outputs]
        return torch.cat([oracle.torch_logprobs(model, prompt + new)[-len(new) :] for prompt, new in rows])

    ours = torch.cat([oracle.drawn_logprobs(output.outputs[0]) for output in outputs])
    exact = reference(torch.float32)
    assert (ours - exact).norm() <= 2 * (reference(getattr(torch, half)) - exact).norm()


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
def test_tuned_training_errs_at_most_twice_as_much_as_transformers(tiny_model, tmp_path, lora, family):
    """Shapes that all of Hopper's own kernels take. The second step must overwrite the first one's gradient."""
    shape = {"hidden_size": 512, "intermediate_size": 4096, "vocab": 16384, "max_position_embeddings": 2048}
    folder = tiny_model(family, num_attention_heads=32, num_key_value_heads=8, head_dim=64, **shape)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", deviation=0.02) if lora else None
    rows = oracle.random_rows([2000, 700, 2, 1301], vocab=16384)
    options = oracle.KEEP_GRADIENT | {"max_steps": 2, "learning_rate": 0.0, "dtype": "bfloat16", "max_length": 2048}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, "cuda:0", **options) as trainer:
        assert trainer.plan.settings["micro_batch_tokens"] > 2048
        trainer.train()

    def reference(dtype):
        with torch.device("cuda:0"):
            model = oracle.torch_model(folder, adapter, dtype).cuda()
            oracle.torch_loss(model, rows).backward()
        return {name: gradient.cpu() for name, gradient in oracle.torch_gradients(model).items()}

    ours, exact, theirs = oracle.our_gradients(tmp_path, 2), reference(torch.float32), reference(torch.bfloat16)
    for name, gradient in exact.items():
        assert (ours[name] - gradient).norm() <= 2 * (theirs[name] - gradient).norm(), name


def test_dropout_inside_the_gemms_has_the_masks_of_fp32_and_errs_no_more_than_without(tiny_model, tmp_path):
    folder = tiny_model(hidden_size=512, intermediate_size=4096, head_dim=64, max_position_embeddings=2048)
    rows = oracle.random_rows([2000, 700, 2, 1301])

    def gradient(rate, dtype):
        adapter = oracle.make_adapter(folder, tmp_path / "adapter", lora_dropout=rate)
        options = oracle.KEEP_GRADIENT | {"dtype": dtype, "max_length": 2048}
        with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, "cuda:0", **options) as trainer:
            trainer.train()
        return torch.cat([each.flatten() for each in oracle.our_gradients(tmp_path).values()])

    def error(rate):
        exact = gradient(rate, "float32")
        return (gradient(rate, "bfloat16") - exact).norm() / exact.norm()

    assert error(0.3) <= 2 * error(0.0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_four_bits_err_at_most_twice_as_much_as_transformers(tiny_model, tmp_path, family, half):
    """From more rows than the fused kernel takes down to one, and then a gradient."""
    folder = tiny_model(family, hidden_size=256, intermediate_size=384, dtype=torch.bfloat16)
    stored, unpacked = quantised(folder)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    model = oracle.our_model(with_weights(folder, tmp_path / "packed", stored), adapter)
    plain = with_weights(folder, tmp_path / "plain", unpacked)
    counts = [2] * 40 + [4] * 50 + [6] * 25 + [9] * 12 + list(range(10, 40, 3))
    with oracle.engine(model, "cuda:0", dtype=half, max_model_len=64) as llm:
        params = [onefit.SamplingParams(max_tokens=count, seed=0, logprobs=0, ignore_eos=True) for count in counts]
        outputs = llm.generate(oracle.random_ids([3] * len(counts)), params)
    rows = oracle.random_rows([200, 60])
    with oracle.sft_trainer(model, rows, tmp_path, "cuda:0", dtype=half, **oracle.KEEP_GRADIENT) as trainer:
        trainer.train()

    def reference(dtype):
        model = oracle.torch_model(plain, adapter, dtype)
        oracle.torch_loss(model, rows).backward()
        with torch.no_grad():
            drawn = [
                oracle.torch_logprobs(model, each.prompt_token_ids + each.outputs[0].token_ids)[2:] for each in outputs
            ]
        return torch.cat(drawn), flat(oracle.torch_gradients(model))

    ours = torch.cat([oracle.drawn_logprobs(each.outputs[0]) for each in outputs]), flat(oracle.our_gradients(tmp_path))
    for found, exact, theirs in zip(ours, reference(torch.float32), reference(getattr(torch, half)), strict=True):
        assert (found - exact).norm() <= 2 * (theirs - exact).norm()


def test_shared_prompts_cost_no_accuracy_in_bfloat16(tiny_model, tmp_path):
    folder = tiny_model("llama", hidden_size=256, head_dim=64)
    parts = zip(*(oracle.random_ids([150, 20, 70], seed) for seed in range(3)), strict=True)
    pairs = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in parts]

    def gradient(device, dtype, share):
        options = oracle.KEEP_GRADIENT | {"device": device, "dtype": dtype, "share_prompts": share}
        with onefit.DPOTrainer(folder, train_dataset=pairs, output_dir=tmp_path, **options) as trainer:
            trainer.train()
        return torch.cat([each.flatten() for each in oracle.our_gradients(tmp_path).values()])

    exact = gradient("cpu", "float32", False)
    shared, apart = ((gradient("cuda:0", "bfloat16", share) - exact).norm() for share in (True, False))
    assert shared <= 1.2 * apart <= 0.1 * exact.norm()


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("gemma3", {"sliding_window": 70, "sliding_window_pattern": 2})]
)
def test_completions_that_read_their_prompt_once(tiny_model, make_llm, family, options):
    """Each prompt saves a layer 23 reads of 27 pages of 64 KiB. The short one shares nothing."""
    folder = tiny_model(family, num_attention_heads=16, num_key_value_heads=8, head_dim=128, **options)
    llm = make_llm(folder, dtype="bfloat16", max_model_len=512, max_num_seqs=72)
    outputs = oracle.generate(llm, oracle.random_ids([440, 9, 447]), n=24, max_tokens=24, ignore_eos=True, logprobs=0)
    rows = [output.prompt_token_ids + each.token_ids for output in outputs for each in output.outputs]
    ours = torch.cat([oracle.drawn_logprobs(each) for output in outputs for each in output.outputs])
    exact, theirs = (
        torch.cat([oracle.torch_logprobs(model, ids)[-24:] for ids in rows[::4]])
        for model in (oracle.torch_model(folder), oracle.torch_model(folder, dtype=torch.bfloat16))
    )
    assert (ours.view(-1, 24)[::4].flatten() - exact).norm() <= 2 * (theirs - exact).norm()
