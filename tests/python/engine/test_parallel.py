"""Several ranks, as real processes, give what transformers and one rank give."""

import oracle
import pytest
import tiny
import torch
from oracle import KEEP_GRADIENT, LAST_GRADIENT, assert_close, assert_same_gradients, logged, our_gradients
from safetensors.torch import load_file

import onefit

LENGTHS = [5, 31, 12, 3, 20, 9, 17, 40]
ROWS = oracle.random_rows(LENGTHS, unlabelled=1, vocab=tiny.VOCAB)
PROMPTS = oracle.random_ids([3, 18, 7], vocab=tiny.VOCAB)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
ALONE, REPLICAS, SHARDS, BOTH = (1, 1), (2, 1), (1, 2), (2, 2)


@pytest.fixture
def placed(devices):
    """Gives the device and the options for so many replicas of so many shards, with a global batch of `batch`."""

    def options(layout, batch=None):
        replicas, shards = layout
        sizes = {"per_device_train_batch_size": batch // replicas} if batch else {}
        return {"device": devices(replicas * shards), "tensor_parallel_size": shards, **sizes}

    return options


def train(trainer):
    with trainer:
        trainer.train()
    return trainer


def assert_same_run(one, other, folders, step=2):
    for ours, theirs in zip(one.state.log_history[:-1], other.state.log_history[:-1], strict=True):
        assert ours == pytest.approx(theirs | {name: ours[name] for name in ours if "time" in name}, abs=1e-4, rel=1e-4)
    assert_same_gradients(*(our_gradients(folder, step) for folder in folders))
    assert_close(*(oracle.saved_weights(folder / f"checkpoint-{step}") for folder in folders))


@pytest.mark.parametrize("layout", [REPLICAS, SHARDS])
def test_noise_and_a_gaussian_start_are_those_of_one_rank(tiny_model, placed, tmp_path, layout):
    lora = onefit.LoraConfig(target_modules="all-linear", init_lora_weights="gaussian")
    options = LAST_GRADIENT | {"lora": lora, "neftune_noise_alpha": 5}
    folders = [tmp_path / "one", tmp_path / "several"]
    runs = [
        train(oracle.sft_trainer(tiny_model(), ROWS, folder, **placed(each, len(ROWS)), **options))
        for folder, each in zip(folders, (ALONE, layout), strict=True)
    ]
    assert_same_run(*runs, folders)


@pytest.mark.parametrize(
    ("family", "layout", "lora"),
    [
        *((family, SHARDS, False) for family in ("llama3", "qwen3", "opt350", "gemma2", "phi3", "gpt2")),
        *(("qwen2", layout, lora) for layout in (REPLICAS, (1, 4)) for lora in (False, True)),
        ("qwen2", (1, 4), "dora"),
        ("opt350", SHARDS, True),
        ("phi3", SHARDS, True),
        ("gemma4", SHARDS, False),
        ("gemma4_large", SHARDS, True),
        ("olmo2", (1, 4), False),
        ("qwen3_5", SHARDS, True),
        ("llama3", BOTH, False),
    ],
)
def test_loss_gradient_and_text_are_those_of_transformers(tiny_model, placed, tmp_path, family, layout, lora):
    folder = tiny_model(family)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", use_dora=lora == "dora") if lora else None
    theirs = oracle.torch_model(folder, adapter)
    loss = oracle.torch_loss(theirs, ROWS)
    loss.backward()
    gradients = oracle.torch_gradients(theirs)

    options = placed(layout, len(ROWS)) | KEEP_GRADIENT | {"learning_rate": 0.0}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, tmp_path, **options) as trainer:
        trainer.train()
        assert oracle.greedy(trainer.llm, PROMPTS) == [oracle.torch_greedy(theirs, prompt) for prompt in PROMPTS]
        assert_close(oracle.our_logprobs(trainer.llm, PROMPTS[1]), oracle.torch_logprobs(theirs, PROMPTS[1]))
        assert trainer.plan.settings["global_batch_size"] == len(ROWS)
        assert len(trainer.memory()) == layout[0] * layout[1]
        for name, usage in trainer.memory().items():
            assert usage["peak"] <= usage["arena"] == trainer.plan.devices[name].arena
    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-4)
    norm = torch.cat([each.flatten() for each in gradients.values()]).norm().item()
    assert logged(trainer, "grad_norm") == pytest.approx([norm], rel=1e-4)
    assert_same_gradients(our_gradients(tmp_path), gradients)
    assert_close(oracle.saved_weights(tmp_path / "checkpoint-1"), oracle.saved_weights(adapter or folder), 0)


@pytest.mark.parametrize("layout", [REPLICAS, SHARDS])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_random_weights_a_new_adapter_and_dropout_do_not_depend_on_the_ranks(
    tiny_model, placed, tmp_path, layout, dora
):
    targets = ["k_proj", "up_proj", "down_proj", "lm_head"]
    lora = onefit.LoraConfig(r=4, lora_dropout=0.3, target_modules=targets, use_dora=dora)
    options = LAST_GRADIENT | {"lora": lora, "load_format": "dummy", "eval_rows": ROWS[:3], "eval_strategy": "steps"}
    folders = [tmp_path / "one", tmp_path / "two"]
    runs = [
        train(oracle.sft_trainer(tiny_model(), ROWS, folder, **options, **placed(each, 4)))
        for folder, each in zip(folders, (ALONE, layout), strict=True)
    ]
    assert_same_run(*runs, folders)


def grpo(model, folder, **options):
    return oracle.grpo_trainer(model, oracle.id_sum, PROMPTS * 2, folder, beta=0.1, **options)


def dpo(model, folder, **options):
    pairs = [{"prompt": ids[:2], "chosen": ids[2:], "rejected": ids[:0:-1]} for ids in oracle.random_ids(LENGTHS)]
    args = onefit.DPOConfig(folder, dtype="float32", **oracle.QUIET | options)
    return onefit.DPOTrainer(model, args=args, train_dataset=pairs)


def online_dpo(model, folder, **options):
    args = onefit.OnlineDPOConfig(folder, dtype="float32", max_new_tokens=9, **oracle.QUIET | options)
    rows = [{"prompt": prompt} for prompt in PROMPTS * 3]
    return onefit.OnlineDPOTrainer(model, reward_funcs=oracle.id_sum, args=args, train_dataset=rows)


@pytest.mark.parametrize("make", [grpo, dpo, online_dpo])
def test_every_trainer_gives_the_run_of_one_rank(tiny_model, placed, tmp_path, make):
    runs = {
        layout: train(make(tiny_model(), tmp_path / str(layout), **LAST_GRADIENT, **placed(layout, 8)))
        for layout in (ALONE, REPLICAS, SHARDS)
    }
    for layout in (REPLICAS, SHARDS):
        assert_same_run(runs[ALONE], runs[layout], [tmp_path / str(ALONE), tmp_path / str(layout)])


@pytest.mark.parametrize(("first", "second"), [(REPLICAS, ALONE), (SHARDS, ALONE), (ALONE, BOTH)])
def test_a_checkpoint_resumes_on_other_ranks(tiny_model, placed, tmp_path, first, second):
    options = LAST_GRADIENT | {"adam_beta1": 0.9, "save_steps": 1}
    folders = [tmp_path / "unbroken", tmp_path / "resumed"]
    unbroken = train(oracle.sft_trainer(tiny_model("qwen2"), ROWS, folders[0], **options, **placed(first, 4)))
    with oracle.sft_trainer(tiny_model("qwen2"), ROWS, folders[1], **options, **placed(second, 4)) as resumed:
        resumed.train(folders[0] / "checkpoint-1")
    assert_same_run(unbroken, resumed, folders)


def test_replicas_share_the_optimiser_state(tiny_model, placed, tmp_path):
    options = LAST_GRADIENT | {"optim": "adamw_8bit"}
    runs = [
        train(oracle.sft_trainer(tiny_model(), ROWS, tmp_path / str(each), **options, **placed(each, 4)))
        for each in (ALONE, REPLICAS)
    ]
    alone, shared = (next(iter(run.plan.devices.values())).parts["optimizer"] for run in runs)
    assert shared < 0.55 * alone
    states = [load_file(tmp_path / str(each) / "checkpoint-2" / "optimizer.safetensors") for each in (ALONE, REPLICAS)]
    assert states[0].keys() == states[1].keys()
    assert_close(*(oracle.saved_weights(tmp_path / str(each) / "checkpoint-2") for each in (ALONE, REPLICAS)))


@pytest.mark.parametrize("prequantised", [False, True])
def test_four_bit_shards_hold_the_values_of_the_whole_matrix(tiny_model, placed, tmp_path, device, prequantised):
    folder = tiny_model("phi3", hidden_size=128, intermediate_size=256)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    base = {"quantization_config": NF4, "dtype": "float32", "device_map": device}
    if prequantised:
        onefit.AutoModelForCausalLM.from_pretrained(folder, **base).save_pretrained(folder := tmp_path / "packed")
    runs, texts = [], []
    for layout in (ALONE, SHARDS):
        model = oracle.our_model(onefit.AutoModelForCausalLM.from_pretrained(folder, **base), adapter)
        with oracle.sft_trainer(model, ROWS, tmp_path / str(layout), **LAST_GRADIENT, **placed(layout, 4)) as trainer:
            trainer.train()
            trainer.save_merged(tmp_path / f"merged{layout}")
            texts.append(oracle.greedy(trainer.llm, PROMPTS))
            runs.append(trainer)
    assert texts[0] == texts[1]
    assert_same_run(*runs, [tmp_path / str(ALONE), tmp_path / str(SHARDS)])
    assert_close(*(oracle.saved_weights(tmp_path / f"merged{layout}") for layout in (ALONE, SHARDS)), 2**-8)


@pytest.mark.parametrize("layout", [REPLICAS, SHARDS])
def test_requests_bring_adapters_and_are_served(tiny_model, make_llm, serve, placed, tmp_path, layout):
    folder = tiny_model(num_key_value_heads=1)
    adapter = oracle.make_adapter(folder, tmp_path, modules_to_save=["lm_head"])
    llm = make_llm(folder, enable_lora=True, **placed(layout))
    params = onefit.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    adapters = [None, onefit.LoRARequest("a", 1, adapter), None]
    outputs = llm.generate(PROMPTS, params, lora_request=adapters, use_tqdm=False)
    for prompt, request, output in zip(PROMPTS, adapters, outputs, strict=True):
        theirs = oracle.torch_model(folder, request and adapter)
        assert output.outputs[0].token_ids == oracle.torch_greedy(theirs, prompt)
    assert all(usage["parts"]["kv_cache"] > 0 for usage in llm.memory().values())
    reply = serve(llm).api.completions.create(model="base", prompt=PROMPTS[::2], temperature=0, max_tokens=8)
    alone = oracle.generate(llm, PROMPTS[::2], temperature=0, max_tokens=8)
    assert [choice.text for choice in reply.choices] == [output.outputs[0].text for output in alone]


def test_a_second_trainer_takes_over_the_shards(tiny_model, placed, tmp_path):
    losses = []
    for layout in (ALONE, SHARDS):
        first = oracle.sft_trainer(tiny_model(), ROWS, tmp_path, max_steps=1, learning_rate=1e-3, **placed(layout, 8))
        first.train()
        losses.append(logged(train(dpo(first.model, tmp_path, **LAST_GRADIENT, **placed(layout, 8))), "loss"))
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)


def test_replicas_train_while_another_device_generates(tiny_model, placed, tmp_path):
    runs = [
        train(grpo(tiny_model(), tmp_path / str(each), generation_device="cpu:7", **LAST_GRADIENT, **placed(each, 8)))
        for each in (ALONE, REPLICAS)
    ]
    assert_same_run(*runs, [tmp_path / str(ALONE), tmp_path / str(REPLICAS)])
    with pytest.raises(onefit.OnefitError, match="generation_device names some of the devices that train"):
        grpo(tiny_model(), tmp_path, device=["cpu:0", "cpu:1"], generation_device="cpu:1")


@pytest.mark.parametrize("layout", [REPLICAS, SHARDS])
def test_bf16_is_within_twice_the_error_of_transformers(tiny_model, placed, tmp_path, layout):
    folder = tiny_model(hidden_size=256, intermediate_size=512, dtype=torch.bfloat16)
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        model = oracle.torch_model(folder, dtype=dtype)
        oracle.torch_loss(model, ROWS).backward()
        with torch.no_grad():
            found.append((oracle.torch_gradients(model), oracle.torch_logprobs(model, ROWS[-1]["input_ids"])))
    (exact, exact_logprobs), (theirs, their_logprobs) = found
    options = (
        placed(layout, len(ROWS)) | KEEP_GRADIENT | {"learning_rate": 0.0, "dtype": "bfloat16", "max_model_len": 64}
    )
    with oracle.sft_trainer(folder, ROWS, tmp_path, **options) as trainer:
        trainer.train()
        logprobs = oracle.our_logprobs(trainer.llm, ROWS[-1]["input_ids"])
        for count in (1, 12):  # Few rows and many take different kernels.
            (output, *_) = oracle.generate(trainer.llm, PROMPTS[:1], n=count, seed=0, logprobs=0, ignore_eos=True)
            whole = oracle.torch_logprobs(oracle.torch_model(folder), PROMPTS[0] + output.outputs[0].token_ids)
            error = (oracle.drawn_logprobs(output.outputs[0]) - whole[len(PROMPTS[0]) - 1 :]).abs().mean()
            assert error <= 2 * (their_logprobs - exact_logprobs).abs().mean()

    def error_of(gradients):
        return torch.cat([(gradients[name] - exact[name]).flatten() for name in exact]).norm()

    assert error_of(our_gradients(tmp_path)) <= 2 * error_of(theirs)
    assert (logprobs - exact_logprobs).norm() <= 2 * (their_logprobs - exact_logprobs).norm()
