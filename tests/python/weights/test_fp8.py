"""FP8 weights, against transformers and PEFT on their dequantised values."""

import json
import math
from functools import partial
from pydoc_data.topics import topics

import fp8_rounding
import oracle
import pytest
import torch
import transformers
from any_trainer import KINDS, gradient_norms
from fp8_files import by_compressed_tensors, by_transformers, declaring, dequantised
from oracle import KEEP_GRADIENT, assert_close, assert_same_gradients, saved_weights
from packing import with_weights
from paths import ROOT

import onefit
from onefit import OnefitError

(IDS,) = oracle.random_ids([40])
LORA = onefit.LoraConfig(r=4, target_modules="all-linear")
UP = "model.layers.1.mlp.up_proj.weight"
SMALL_BLOCK = (16, 8)

# The writer, and the model's shape. The second leaves the keys and values dense, and the fourth has partial blocks.
FILES = {
    "small blocks": (partial(by_transformers, block=SMALL_BLOCK), {}),
    "blocks": (partial(by_transformers, scale_dtype=torch.bfloat16), {"hidden_size": 128, "intermediate_size": 256}),
    "tensor": (partial(by_transformers, block=None), {}),
    "compressed blocks": (partial(by_compressed_tensors, preset="FP8_BLOCK"), {"intermediate_size": 288}),
    "compressed rows": (partial(by_compressed_tensors, preset="FP8_DYNAMIC"), {}),
    "compressed tensor": (partial(by_compressed_tensors, preset="FP8"), {}),
}


def check_against(reference, model, output, **options):
    """Log-probabilities in prefill and decoding, LoRA's gradients, and the plan."""
    rows = oracle.random_rows([70, 9, 33], unlabelled=4)
    with oracle.sft_trainer(model, rows, output, **KEEP_GRADIENT, max_model_len=128, **options) as trainer:
        assert_close(oracle.our_logprobs(trainer.llm, IDS), oracle.torch_logprobs(reference, IDS))
        decoded = oracle.generate(trainer.llm, [IDS], seed=0, max_tokens=6, ignore_eos=True, logprobs=0)
        oracle.assert_decoded_as_by(reference, decoded)
        trainer.train()
        if len(trainer.plan.devices) == 1:
            oracle.assert_exact(trainer)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(output), oracle.torch_gradients(reference))


@pytest.mark.parametrize(
    ("kind", "shards"), [*((kind, 1) for kind in FILES), ("small blocks", 2), ("compressed rows", 2), ("tensor", 2)]
)
def test_a_file_equals_its_dequantised_values(tiny_model, devices, tmp_path, kind, shards):
    write, shape = FILES[kind]
    folder = tiny_model("qwen2", **shape)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    stored = write(folder, tmp_path / "fp8")
    plain = dequantised(stored, tmp_path / "plain", SMALL_BLOCK if kind == "small blocks" else (128, 128))
    placement = {"device": devices(shards), "tensor_parallel_size": shards}
    check_against(oracle.torch_model(plain, adapter), oracle.our_model(stored, adapter), tmp_path, **placement)


def test_a_file_with_a_matrix_for_each_expert(tiny_model, make_llm, tmp_path):
    stored = by_transformers(tiny_model("qwen3_moe", moe_intermediate_size=32), tmp_path / "fp8", SMALL_BLOCK)
    reference = oracle.torch_model(dequantised(stored, tmp_path / "plain", SMALL_BLOCK))
    llm = make_llm(stored)
    assert_close(oracle.our_logprobs(llm, IDS), oracle.torch_logprobs(reference, IDS))
    oracle.assert_decoded_as_by(reference, oracle.generate(llm, [IDS], seed=0, max_tokens=4, logprobs=0))
    onefit.AutoModelForCausalLM.from_pretrained(stored).save_pretrained(tmp_path / "saved")
    assert_close(
        *(
            {name: each.float() for name, each in saved_weights(folder).items()}
            for folder in (tmp_path / "saved", stored)
        ),
        0,
    )


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "shards"), [("llama", 1), ("gpt2", 1), ("qwen3_5", 1), ("phi3", 2), ("qwen3_moe", 1)]
)
def test_quantising_while_loading(tiny_model, devices, tmp_path, family, shards):
    folder = tiny_model(family)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    base = fp8_rounding.quantise_in_place(oracle.torch_model(folder), rounds_activations=False)
    base.save_pretrained(tmp_path / "plain")
    options = {"device": devices(shards), "tensor_parallel_size": shards, "quantization": "fp8"}
    check_against(
        oracle.torch_model(tmp_path / "plain", adapter), oracle.our_model(folder, adapter), tmp_path, **options
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_trainer_learns_on_fp8_what_it_learns_on_its_values(tiny_model, device, tmp_path, kind):
    fp8_rounding.quantise_in_place(oracle.torch_model(tiny_model()), False).save_pretrained(tmp_path / "saved")
    plain = with_weights(tiny_model(), tmp_path / "plain", saved_weights(tmp_path / "saved"))
    norms = partial(gradient_norms, kind, teacher=tiny_model("qwen2"), device=device, output_dir=tmp_path / "out")
    assert norms(tiny_model(), quantization="fp8") == pytest.approx(norms(plain), rel=1e-3)


def test_an_adapter_opens_on_the_base_that_it_was_trained_on(make_sft, make_llm, tmp_path):
    trainer = make_sft([{"input_ids": IDS}], peft_config=LORA, quantization="fp8", learning_rate=1e-2)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    live = oracle.our_logprobs(trainer.llm, IDS)
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "adapter"), IDS), live)
    original = make_llm(tmp_path / "adapter", quantization_config=onefit.BitsAndBytesConfig())
    assert (oracle.our_logprobs(original, IDS) - live).abs().max() > 1e-2


def test_transformers_loads_an_export(make_sft, make_llm, tmp_path):
    trainer = make_sft([{"input_ids": IDS}], peft_config=LORA, learning_rate=1e-2)
    trainer.train()
    trainer.save_merged(tmp_path / "merged")
    trainer.export(tmp_path / "fp8", "safetensors", "fp8")
    expected = fp8_rounding.quantise_in_place(oracle.torch_model(tmp_path / "merged"), rounds_activations=False)
    assert saved_weights(tmp_path / "fp8")[UP].dtype == torch.float8_e4m3fn
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "fp8"), IDS), oracle.torch_logprobs(expected, IDS))

    pytest.importorskip("compressed_tensors")
    loaded = oracle.torch_model(tmp_path / "fp8")
    # It rounds activations too, with a scale for each token.
    assert (oracle.torch_logprobs(loaded, IDS) - oracle.torch_logprobs(expected, IDS)).abs().mean() < 0.2
    for name, weight in expected.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight), name


def test_a_file_with_blocks_is_saved_as_it_was(tiny_model, tmp_path):
    stored = by_transformers(tiny_model(), tmp_path / "theirs", SMALL_BLOCK)
    onefit.AutoModelForCausalLM.from_pretrained(stored).save_pretrained(tmp_path / "ours")
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "ours", stored))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_scales_that_no_one_config_describes_are_not_saved(tiny_model, tmp_path):
    stored = by_transformers(tiny_model(), tmp_path / "blocks", SMALL_BLOCK)
    mixed = with_weights(stored, tmp_path / "mixed", saved_weights(stored) | {f"{UP}_scale_inv": torch.ones(1)})
    with pytest.raises(OnefitError, match="up_proj is in fp8, and others are in fp8 in blocks"):
        onefit.AutoModelForCausalLM.from_pretrained(mixed).save_pretrained(tmp_path / "saved")


def test_a_plan_holds_for_a_full_micro_batch_whatever_the_mean_row(tmp_path):
    options = {"target": "h100", "memory_budget": "6GiB", "quantization": "fp8", "peft_config": LORA}
    options |= {"max_length": None, "output_dir": tmp_path}

    def workspace(lengths):
        rows = [{"input_ids": [1] * length} for length in lengths]
        with onefit.SFTTrainer(ROOT / "models/llama-3.2-1b", train_dataset=rows, **options) as trainer:
            assert trainer.plan.settings["micro_batch_tokens"] == 4096
            return oracle.planned(trainer).parts["workspace"]

    assert workspace([4096] + [3000] * 7) == workspace([4096] * 8)


def test_a_config_alone_plans_the_same(tiny_model, make_llm, tmp_path):
    stored = by_transformers(tiny_model(), tmp_path / "fp8", SMALL_BLOCK)
    dummy = make_llm(stored, load_format="dummy")
    assert oracle.planned(dummy).parts == oracle.planned(make_llm(stored)).parts
    assert oracle.our_logprobs(dummy, IDS).isfinite().all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(f"{UP}_scale_inv"), "exactly one of"),
        (lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(5, 8)}), r"has the shape \[5, 8\]"),
        (lambda tensors: tensors.update({f"{UP}_scale_inv": torch.ones(6, 8).byte()}), "is U8"),
        (lambda tensors: tensors.update({UP: tensors[UP][:-1].clone()}), r"has the shape \[95, 64\]"),
        (lambda tensors: tensors.update({UP: tensors[UP].view(torch.float8_e5m2)}), "up_proj"),
        (lambda tensors: tensors.update({UP: tensors[UP].float()}), "scale_inv"),
    ],
)
def test_a_damaged_file_is_refused_by_its_tensor(tiny_model, make_llm, tmp_path, damage, message):
    stored = by_transformers(tiny_model(), tmp_path / "fp8", SMALL_BLOCK)
    tensors = saved_weights(stored)
    damage(tensors)
    with pytest.raises(OnefitError, match=message) as error:
        make_llm(with_weights(stored, tmp_path / "damaged", tensors))
    assert UP in str(error.value)


def test_what_cannot_work_is_refused(tiny_model, make_sft, make_llm, devices, tmp_path):
    with pytest.raises(OnefitError, match="peft_config"):
        make_sft([{"input_ids": IDS}], quantization="fp8")
    with pytest.raises(OnefitError, match="quantised as bitsandbytes"):
        make_llm(quantization="fp8", quantization_config={"load_in_4bit": True})
    with pytest.raises(OnefitError, match="not in that format"):
        make_llm(quantization="awq")
    with pytest.raises(OnefitError, match="scales are by row"):
        make_llm(quantization_config=transformers.FineGrainedFP8Config())
    with pytest.raises(OnefitError, match="would cut through the FP8 blocks"):
        make_llm(by_transformers(tiny_model(), tmp_path / "cut", (32, 8)), device=devices(2), tensor_parallel_size=2)
    stored = by_compressed_tensors(tiny_model(), tmp_path / "groups", "FP8_DYNAMIC")
    scheme = json.loads((stored / "config.json").read_text())["quantization_config"]
    scheme["config_groups"]["group_0"]["weights"]["strategy"] = "group"
    with pytest.raises(OnefitError, match="strategy"):
        make_llm(declaring(stored, scheme))


@pytest.mark.long
def test_the_perplexity_of_real_text_hardly_rises(real_model, make_llm, device, record_property):
    """A device that does not round activations is joined by PyTorch, which does."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    texts = [tokenizer(topics[name]).input_ids[:512] for name in ("execmodel", "import", "objects", "exceptions")]

    def perplexity(score):
        return math.exp(-torch.cat([score(ids) for ids in texts]).mean())

    options = {"dtype": "float32" if device == "cpu" else "auto", "max_model_len": 520}
    plain, fp8 = (
        perplexity(partial(oracle.our_logprobs, make_llm(real_model, quantization=each, **options)))
        for each in (None, "fp8")
    )
    with torch.no_grad():
        model = fp8_rounding.quantise_in_place(oracle.torch_model(real_model), rounds_activations=True)
        rounded = perplexity(partial(oracle.torch_logprobs, model))
    record_property("perplexities", (plain, fp8, rounded))
    assert max(fp8, rounded) < 1.02 * plain, (plain, fp8, rounded)
