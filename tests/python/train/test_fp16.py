"""fp16 and its loss scale. The CPU scales as a GPU does but computes in fp32, so it needs far more to overflow."""

import json
import math
import shutil

import oracle
import pytest
import torch
from oracle import flat, logged
from safetensors.torch import load_file, save_file

import onefit
from onefit import OnefitError

ROWS = oracle.random_rows([12, 30, 7, 21], vocab=200)
FP16 = {"dtype": "float16"}
EMBEDDING = "model.embed_tokens.weight"


def rewritten(folder, to, change):
    """A copy of a model or an adapter, with `change(name, tensor)` in place of each tensor."""
    shutil.copytree(folder, to)
    (path,) = to.glob("*model.safetensors")
    save_file({name: change(name, each) for name, each in load_file(path).items()}, path, {"format": "pt"})
    return to


def relative_error(found, exact):
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def exact_gradient(folder, adapter=None):
    model = oracle.torch_model(folder, adapter)
    oracle.torch_loss(model, ROWS).backward()
    return flat(oracle.torch_gradients(model))


@pytest.fixture
def tolerance(device):
    return 1e-4 if device == "cpu" else 2e-2


@pytest.fixture
def base(tiny_model):
    return tiny_model(dtype=torch.float16)


@pytest.fixture
def train(device, tmp_path):
    def run(model, name="out", resume=None, rows=ROWS, on=device, **options):
        with oracle.sft_trainer(model, rows, tmp_path / name, on, **FP16 | options) as trainer:
            trainer.train(resume)
            trainer.save_model()
        return trainer

    return run


@pytest.fixture
def steep(base, device, tmp_path):
    """An adapter whose B is scaled up and A down: its results stay, and A's gradient overflows. And options for it."""
    factor = 2.0**58 if device == "cpu" else 2.0**15
    plain = oracle.make_adapter(base, tmp_path / "plain")
    adapter = rewritten(plain, tmp_path / "steep", lambda name, each: each * factor ** (1 if "lora_B" in name else -1))
    options = {"learning_rate": 1e-3 / factor, "max_grad_norm": 0.0, "save_strategy": "steps", "save_steps": 1}
    return adapter, options | {"max_steps": 7}


@pytest.mark.parametrize(("count", "shards"), [(1, 1), (2, 1), (2, 2)], ids=["alone", "replicas", "shards"])
def test_the_scale_is_divided_out_of_the_gradient(train, base, devices, tolerance, tmp_path, count, shards):
    trainer = train(base, on=devices(count), tensor_parallel_size=shards, **oracle.KEEP_GRADIENT)
    exact = exact_gradient(base)
    assert logged(trainer, "loss_scale") == [512]  # Eight over the weight of each of 66 targets, rounded down.
    assert logged(trainer, "grad_norm") == pytest.approx([float(exact.norm())], rel=tolerance)
    assert relative_error(flat(oracle.our_gradients(tmp_path / "out")), exact) < tolerance


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_weights_that_the_scores_decide_are_scaled_too(base, device, tolerance, tmp_path, method):
    def gradient(dtype):
        options = oracle.QUIET | oracle.KEEP_GRADIENT | {"device": device, "dtype": dtype, "output_dir": tmp_path}
        if method == "dpo":
            rows = [{"prompt": ids[:3], "chosen": ids[3:], "rejected": ids[:2]} for ids in oracle.random_ids([9, 20])]
            trainer = onefit.DPOTrainer(base, train_dataset=rows, **options)
        else:  # With two tokens to choose from, rounding hardly changes the rollouts.
            options |= {"beta": 0.1, "max_completion_length": 3, "generation_kwargs": {"allowed_token_ids": [5, 6]}}
            trainer = onefit.GRPOTrainer(base, oracle.id_sum, train_dataset=[{"prompt": [1, 2, 3]}], **options)
        with trainer:
            trainer.train()
        return flat(oracle.our_gradients(tmp_path)), logged(trainer, "loss_scale")

    (found, (scale,)), (exact, unscaled) = gradient("float16"), gradient("float32")
    assert scale > 8
    assert unscaled == []
    assert relative_error(found, exact) < tolerance


def test_the_fp16_flag_scales_the_loss_on_a_gpu_only(train, base, device):
    trainer = train(base, dtype="auto", fp16=True, max_steps=1)
    assert logged(trainer, "loss_scale") == ([] if device == "cpu" else [512])


def test_an_overflow_skips_the_step_and_is_counted(train, base, steep, tolerance, tmp_path, caplog):
    adapter, options = steep
    trainer = train(oracle.our_model(base, adapter), **options)
    skipped = int(logged(trainer, "skipped_steps")[-1])
    assert 0 < skipped < 7
    assert logged(trainer, "skipped_steps") == [min(step, skipped) for step in range(1, 8)]
    assert logged(trainer, "loss_scale")[:skipped] == [256, 64, 8, 1 / 2, 1 / 64][:skipped]
    assert [math.isnan(norm) for norm in logged(trainer, "grad_norm")] == [step < skipped for step in range(7)]
    assert caplog.text.count("its step was skipped") == 1

    oracle.assert_close(
        oracle.saved_weights(tmp_path / "out" / f"checkpoint-{skipped}"), oracle.saved_weights(adapter), 0
    )
    # The next step is the first for the schedule and for Adam's moments.
    assert logged(trainer, "learning_rate")[skipped] == pytest.approx(options["learning_rate"], rel=1e-6, abs=0)
    first_moment = flat(oracle.our_gradients(tmp_path / "out", skipped + 1))
    assert relative_error(10 * first_moment, exact_gradient(base, adapter)) < 3 * tolerance


def test_a_run_resumes_between_two_overflows(train, base, steep, device, tmp_path):
    adapter, options = steep
    whole = train(oracle.our_model(base, adapter), "whole", **options)
    resumed = train(oracle.our_model(base, adapter), "resumed", tmp_path / "whole" / "checkpoint-1", **options)
    assert logged(whole, "skipped_steps")[1] == 2
    for name in ("loss_scale", "skipped_steps", "learning_rate"):
        assert logged(resumed, name) == logged(whole, name)
    if device == "cpu":
        oracle.assert_close(oracle.saved_weights(tmp_path / "resumed"), oracle.saved_weights(tmp_path / "whole"), 0)


def test_the_masters_of_fp16_weights_resume_exactly(train, base, device, tmp_path):
    options = {"max_steps": 4, "learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 2}
    train(base, "whole", **options)
    checkpoint = tmp_path / "whole" / "checkpoint-2"
    train(base, "resumed", checkpoint, **options | ({} if device == "cpu" else {"learning_rate": 0}))
    expected = tmp_path / "whole" / "checkpoint-4" if device == "cpu" else checkpoint
    found = tmp_path / "resumed" / "checkpoint-4"
    assert oracle.saved_weights(found)[EMBEDDING].dtype == torch.float16
    oracle.assert_close(oracle.saved_weights(found), oracle.saved_weights(expected), 0)
    low_bits = [load_file(each / "optimizer.safetensors")[EMBEDDING + ".fp16.low_bits"] for each in (found, expected)]
    assert low_bits[0].any()
    assert torch.equal(*low_bits)
    with pytest.raises(OnefitError, match='Resume with dtype="float16"'):
        train(base, "other", checkpoint, dtype="bfloat16", on="cpu", **options)


@pytest.fixture
def with_bad_token(base, tmp_path):
    """A model whose forward pass is not finite on token 200."""

    def change(name, each):
        return each.index_fill(0, torch.tensor(200), math.inf) if name == EMBEDDING else each

    return rewritten(base, tmp_path / "bad", change)


def test_a_row_that_overflows_the_forward_pass_costs_one_step(train, with_bad_token, tmp_path):
    rows = [ROWS[0], {"input_ids": [1, 200, 3], "labels": [1, 200, 3]}, ROWS[1]]
    options = oracle.IN_ORDER | {"per_device_train_batch_size": 1, "max_steps": 3, "save_strategy": "steps"}
    trainer = train(with_bad_token, rows=rows, lora=onefit.LoraConfig(), **options)
    assert logged(trainer, "skipped_steps") == [0, 1, 1]
    assert logged(trainer, "loss_scale") == [64] * 3
    assert [math.isnan(loss) for loss in logged(trainer, "loss")] == [False, True, False]
    assert math.isfinite(*logged(trainer, "train_loss"))
    assert flat(oracle.saved_weights(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), (1, {"optim": "adamw_8bit"}), (2, {}), (2, {"tensor_parallel_size": 2})],
    ids=["alone", "8bit", "replicas", "shards"],
)
def test_a_skipped_step_leaves_no_trace_in_full_training(
    train, with_bad_token, devices, tolerance, tmp_path, count, options
):
    replicas = count // options.get("tensor_parallel_size", 1)
    options = options | oracle.IN_ORDER | {"on": devices(count), "per_device_train_batch_size": 1}
    options |= {"num_train_epochs": 1, "lr_scheduler_type": "constant", "learning_rate": 1e-3, "adam_epsilon": 1e-2}
    first, last = [ROWS[0]] * replicas, [ROWS[1]] * replicas
    bad = [ROWS[2]] * (replicas - 1) + [{"input_ids": [1, 200, 3], "labels": [1, 200, 3]}]
    assert logged(train(with_bad_token, "with", rows=first + bad + last, **options), "skipped_steps") == [0, 1, 1]
    train(with_bad_token, "without", rows=first + last, **options)
    found, expected, start = (
        flat(oracle.saved_weights(folder)).float().nan_to_num(0, 0, 0)
        for folder in (tmp_path / "with", tmp_path / "without", with_bad_token)
    )
    assert relative_error(found - start, expected - start) < 5 * tolerance


def test_a_model_that_always_overflows_is_told_what_to_use(train, with_bad_token, make_sft, make_llm):
    rows = [{"input_ids": [1, 200, 3]}]
    for steps, cause in ((2, "Every step overflowed"), (100, "10 steps in a row")):
        with pytest.raises(OnefitError, match=f'{cause}.*dtype="float32"'):
            train(with_bad_token, rows=rows, max_steps=steps)
    with pytest.raises(OnefitError, match="not finite"):
        make_sft(rows, with_bad_token, **FP16).evaluate(rows)
    llm = make_llm(with_bad_token, **FP16)
    with pytest.raises(OnefitError, match="not finite"):
        oracle.greedy(llm, [[1, 200, 3]])
    assert oracle.greedy(llm, [[1, 2]], 2) == [oracle.torch_greedy(oracle.torch_model(with_bad_token), [1, 2], 2)]


def test_a_weight_beyond_fp16_is_refused_by_name(tiny_model, make_llm, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    folder = rewritten(tiny_model(), tmp_path / "large", lambda own, each: each * (1e6 if own == name else 1))
    with pytest.raises(OnefitError, match=f"{name} has a value that float16 cannot hold"):
        oracle.greedy(make_llm(folder, **FP16), [[1, 2]])


@pytest.mark.parametrize("family", ["gemma2", "gemma3"])
def test_gemma_has_room_for_what_overflows_in_transformers(train, tiny_model, make_llm, tolerance, tmp_path, family):
    factors = {"post_feedforward_layernorm": 6e4, "gate_proj": 100, "up_proj": 100}

    def change(name, each):
        return each * factors.get(name.split(".")[-2], 1)

    folder = rewritten(tiny_model(family, dtype=torch.float16), tmp_path / "large", change)
    ids = ROWS[1]["input_ids"]
    assert not oracle.torch_logprobs(oracle.torch_model(folder, dtype=torch.float16), ids).isfinite().all()
    (output,) = oracle.generate(make_llm(folder, **FP16), [ids], max_tokens=6, prompt_logprobs=0, logprobs=0, seed=0)
    ours = torch.cat([oracle.prompt_logprobs(output), oracle.drawn_logprobs(output.outputs[0])])
    exact = oracle.torch_logprobs(oracle.torch_model(folder), ids + output.outputs[0].token_ids).detach()
    assert relative_error(ours, exact) < tolerance
    train(folder, **oracle.KEEP_GRADIENT)
    assert relative_error(flat(oracle.our_gradients(tmp_path / "out")), exact_gradient(folder)) < tolerance


def test_a_damaged_scale_in_a_checkpoint_is_refused(train, base, tmp_path):
    train(base, max_steps=1, save_strategy="steps")
    path = tmp_path / "out" / "checkpoint-1" / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"loss_scale": -2.0}))
    with pytest.raises(OnefitError, match="loss_scale"):
        train(base, "resumed", path.parent, max_steps=2)
