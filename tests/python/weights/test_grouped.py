"""AWQ, GPTQ and W4A16, against transformers and PEFT on the values that their files stand for."""

import json
import re
from dataclasses import replace
from functools import partial

import grouped_files
import oracle
import pytest
import torch
import transformers
from any_trainer import KINDS, gradient_norms
from grouped_files import Scheme, by_hand, by_library, folders, quantised, with_config
from oracle import KEEP_GRADIENT, assert_close, assert_same_gradients, planned
from packing import is_projection

import onefit
from onefit import AutoModelForCausalLM, LoraConfig, OnefitError, PeftModel

(IDS,) = oracle.random_ids([40])
ROWS = oracle.random_rows([70, 9, 33], unlabelled=4)
AWQ, GPTQ, W4A16 = Scheme("awq"), Scheme("gptq"), Scheme("w4a16")
DESC_ACT = replace(GPTQ, order="shared")
SCHEMES = [
    *(AWQ, GPTQ, W4A16, DESC_ACT, Scheme("gptq_v2", 16), Scheme("gptq", -1, True), Scheme("w4a16", -1)),
    *(Scheme("w4a16", 8, True), Scheme("gptq", 40, True, "own"), Scheme("gptq_v2", order="uneven")),
    replace(W4A16, order="shared"),
]
UP = "model.layers.1.mlp.up_proj"

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize("scheme", [AWQ, DESC_ACT, W4A16, replace(W4A16, symmetric=True)], ids=str)
def test_the_sweeps_packer_writes_what_the_libraries_do(scheme):
    if not grouped_files.has_library(scheme):
        pytest.skip("needs AutoGPTQ")
    matrix = grouped_files.rounded(torch.randn(64, 96, generator=torch.Generator().manual_seed(0)), scheme)
    torch.testing.assert_close(by_hand(matrix, scheme), by_library(matrix, scheme), rtol=0, atol=0)


def assert_trains_and_samples_as(plain, packed, tmp_path, **placement):
    adapter = oracle.make_adapter(plain, tmp_path / "adapter")
    reference = oracle.torch_model(plain, adapter)
    options = KEEP_GRADIENT | placement | {"max_model_len": 128, "dtype": "float32", "output_dir": tmp_path}
    with onefit.SFTTrainer(oracle.our_model(packed, adapter), train_dataset=ROWS, **options) as trainer:
        (output,) = oracle.generate(trainer.llm, [IDS], seed=0, max_tokens=9, ignore_eos=True, logprobs=0)
        trainer.train()
        for name, usage in trainer.memory().items():
            assert usage["peak"] <= usage["arena"] == trainer.plan.devices[name].arena
        if "tensor_parallel_size" not in placement:
            oracle.assert_exact(trainer)
    drawn = output.outputs[0]
    assert_close(oracle.drawn_logprobs(drawn), oracle.torch_logprobs(reference, IDS + drawn.token_ids)[-9:])
    oracle.torch_loss(reference, ROWS).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize(
    ("family", "scheme"),
    [*(("llama", scheme) for scheme in SCHEMES), ("qwen2", AWQ), ("gpt2", DESC_ACT), ("gemma3", W4A16)],
    ids=str,
)
def test_lora_has_the_gradients_of_peft_on_the_dequantised_model(tiny_model, device, tmp_path, family, scheme):
    packed, plain = folders(tiny_model(family), tmp_path, scheme)
    assert_trains_and_samples_as(plain, packed, tmp_path, device=device)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", AWQ),
        ("phi3", DESC_ACT),
        ("phi3", W4A16),
        ("llama", Scheme("gptq", -1)),
        ("qwen3_5", Scheme("w4a16", 16)),
    ],
    ids=str,
)
def test_shards_hold_the_values_of_the_whole_matrix(tiny_model, devices, tmp_path, family, scheme):
    heads = {"linear_num_value_heads": 8} if family == "qwen3_5" else {}  # A shard then starts within a word.
    packed, plain = folders(tiny_model(family, hidden_size=128, intermediate_size=192, **heads), tmp_path, scheme)
    assert_trains_and_samples_as(plain, packed, tmp_path, device=devices(2), tensor_parallel_size=2)


@pytest.mark.parametrize("scheme", [AWQ, DESC_ACT, W4A16], ids=str)
def test_a_matrix_of_several_chunks(tiny_model, make_llm, tmp_path, scheme):
    folder = tiny_model(layers=1, hidden_size=128, intermediate_size=17 * 1024)
    packed, plain = folders(folder, tmp_path, scheme, pack=by_hand)
    assert_close(oracle.our_logprobs(make_llm(packed), IDS), oracle.torch_logprobs(oracle.torch_model(plain), IDS))


def test_each_tensor_has_its_own_format(tiny_model, make_llm, tmp_path):
    """Some stay dense, the head does not, one has another group size, and one has AutoGPTQ's bias of zeros."""

    def wanted(name, weight):
        return (is_projection(name, weight) or "lm_head" in name) and not re.search(r"0.mlp|1.self_attn.k|up_", name)

    folder = tiny_model(vocab_size=288)
    stored, values = quantised(folder, GPTQ, wanted=wanted)
    more, more_values = quantised(folder, Scheme("gptq", 16), wanted=lambda name, _: name.startswith(UP))
    del stored[f"{UP}.weight"]
    stored |= {name: each for name, each in more.items() if name.startswith(UP)} | {f"{UP}.bias": torch.zeros(96)}
    values[f"{UP}.weight"] = more_values[f"{UP}.weight"]
    mixed = with_config(folder, tmp_path / "mixed", stored, GPTQ.config())
    reference = oracle.torch_model(grouped_files.with_weights(folder, tmp_path / "plain", values))
    assert_close(oracle.our_logprobs(make_llm(mixed), IDS), oracle.torch_logprobs(reference, IDS))


def test_one_file_holds_fp8_beside_four_bits(tiny_model, device, tmp_path):
    """Attention is in FP8, but for the keys, which are stacked with it."""
    scheme = replace(W4A16, symmetric=True)
    stored, values = quantised(tiny_model(), scheme, wanted=lambda name, _: "mlp" in name or "k_proj" in name)
    for name in [name for name in stored if re.search(r"[qvo]_proj", name)]:
        scales = stored[name].abs().amax(1, keepdim=True) / 448
        stored |= {name: (stored[name] / scales).to(torch.float8_e4m3fn), f"{name}_scale": scales}
        values[name] = stored[name].float() * scales
    config = scheme.config() | {"format": "mixed-precision"}
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    config["config_groups"]["group_0"]["format"] = "pack-quantized"
    config["config_groups"]["group_1"] = {
        "targets": ["re:.*[qvo]_proj"],
        "weights": weights,
        "format": "float-quantized",
    }
    packed = with_config(tiny_model(), tmp_path / "packed", stored, config)
    plain = grouped_files.with_weights(tiny_model(), tmp_path / "plain", values)
    assert_trains_and_samples_as(plain, packed, tmp_path, device=device)


def test_a_symmetric_file_that_names_the_wrong_version(tiny_model, make_llm, tmp_path):
    scheme = Scheme("gptq_v2", symmetric=True)
    stored, values = quantised(tiny_model(), scheme)
    packed = with_config(tiny_model(), tmp_path / "packed", stored, replace(scheme, files="gptq").config())
    reference = oracle.torch_model(grouped_files.with_weights(tiny_model(), tmp_path / "plain", values))
    assert_close(oracle.our_logprobs(make_llm(packed), IDS), oracle.torch_logprobs(reference, IDS))


@pytest.mark.parametrize("scheme", [AWQ, DESC_ACT, Scheme("w4a16", -1, True)], ids=str)
def test_the_config_alone_plans_what_the_files_take(tiny_model, make_llm, tmp_path, scheme):
    packed, plain = folders(tiny_model(), tmp_path, scheme)
    real, dummy = (make_llm(packed, load_format=each) for each in ("auto", "dummy"))
    assert planned(real).parts == planned(dummy).parts
    assert planned(real).parts["weights"] < 0.6 * planned(make_llm(plain)).parts["weights"]
    assert oracle.our_logprobs(dummy, IDS).isfinite().all()


def test_a_merge_has_sixteen_bits_and_a_saved_adapter_finds_its_base(tiny_model, make_sft, make_llm, tmp_path):
    packed, plain = folders(tiny_model(), tmp_path, DESC_ACT)
    adapter = oracle.make_adapter(plain, tmp_path / "adapter")
    trainer = make_sft(ROWS, oracle.our_model(packed, adapter))
    trainer.save_merged(tmp_path / "merged")
    trainer.save_model(tmp_path / "saved")
    reference = oracle.torch_model(plain, adapter)
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "saved"), IDS), oracle.torch_logprobs(reference, IDS))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.dtype == torch.bfloat16 and not hasattr(merged.config, "quantization_config")
    torch.testing.assert_close(merged.state_dict(), reference.merge_and_unload().bfloat16().state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_every_trainer_learns_what_it_learns_on_the_values(tiny_model, device, tmp_path, kind):
    options = {"teacher": tiny_model("qwen2"), "device": device, "output_dir": tmp_path / "out"}
    options |= {"generation_device": "cpu:1"} if kind == "grpo" else {}
    norms = partial(gradient_norms, kind, **options)
    packed, plain = folders(tiny_model(), tmp_path, AWQ)
    assert norms(packed) == pytest.approx(norms(plain), rel=1e-3)


def test_a_run_does_not_resume_on_other_codes(tiny_model, make_sft, tmp_path):
    stored, _ = quantised(tiny_model(), AWQ)
    options = {"peft_config": LoraConfig(), "max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    make_sft(ROWS, with_config(tiny_model(), tmp_path / "first", stored, AWQ.config()), **options).train()
    stored[f"{UP}.qweight"] += 1
    other = make_sft(ROWS, with_config(tiny_model(), tmp_path / "second", stored, AWQ.config()), **options)
    with pytest.raises(OnefitError, match="the weights differ"):
        other.train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("scheme", "part", "damage"),
    [
        (AWQ, "qzeros", None),
        (AWQ, "qweight", lambda words: words[:, :-1]),
        (AWQ, "qweight", torch.Tensor.long),
        (AWQ, "scales", torch.Tensor.flatten),
        (AWQ, "scales", torch.Tensor.short),
        (AWQ, "scales", lambda scales: scales[[0, 1, 1]]),
        (AWQ, "lora", lambda _: torch.ones(1)),
        (GPTQ, "bias", lambda _: torch.ones(96)),
        (GPTQ, "qzeros", torch.t),
        (GPTQ, "g_idx", lambda groups: groups + 1),
        (GPTQ, "g_idx", lambda groups: groups - 1),
        (GPTQ, "g_idx", lambda groups: groups[1:]),
        (DESC_ACT, "g_idx", None),
        (W4A16, "weight_zero_point", None),
        (W4A16, "weight_scale", None),
        (W4A16, "weight_packed", lambda words: words[:0]),
        (W4A16, "weight_packed", lambda words: words.view(torch.uint8)),
    ],
)
def test_a_damaged_file_is_refused_by_the_tensors_name(tiny_model, make_llm, tmp_path, scheme, part, damage):
    stored, _ = quantised(tiny_model(), scheme, pack=by_hand)
    tensor = stored.pop(f"{UP}.{part}", None)
    if damage:
        stored[f"{UP}.{part}"] = damage(tensor).contiguous()
    with pytest.raises(OnefitError, match=re.escape(f"tensor {UP}.{part}")):
        make_llm(with_config(tiny_model(), tmp_path / "damaged", stored, scheme.config()))


def with_group(**fields):
    config = W4A16.config()
    config["config_groups"]["group_0"] |= fields
    return config


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, r"q_proj\.qweight is quantised, but config\.json has no quantization_config"),
        ({"quant_method": "hqq"}, "hqq.*AWQ, GPTQ"),
        (AWQ.config() | {"version": "gemv"}, "version"),
        (AWQ.config() | {"group_size": 0}, "group_size"),
        (GPTQ.config(), r"q_proj\.(qweight|scales)"),
        (GPTQ.config() | {"bits": 8}, "bits"),
        (GPTQ.config() | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (W4A16.config(), r"lacks the tensor .*q_proj\.weight_packed"),
        (W4A16.config() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (with_group(weights={"num_bits": 8, "type": "int"}), "num_bits"),
        (with_group(weights={"num_bits": 4, "type": "float", "group_size": 16}), "group_0"),
        (with_group(input_activations={"num_bits": 8}), "input_activations"),
    ],
)
def test_a_config_that_is_not_read_or_not_true_is_refused(tiny_model, make_llm, tmp_path, config, cause):
    stored, _ = quantised(tiny_model(), AWQ, pack=by_hand)
    with pytest.raises(OnefitError, match=cause):
        make_llm(with_config(tiny_model(), tmp_path / "packed", stored, config))


def test_what_cannot_work_is_refused(tiny_model, make_sft, make_llm, devices, tmp_path):
    packed, _ = folders(tiny_model(), tmp_path, AWQ, pack=by_hand)
    with pytest.raises(OnefitError, match="peft_config"):
        make_sft(ROWS, packed)
    with pytest.raises(OnefitError, match=r"groups of model\.layers\.0\.mlp\.down_proj"):
        make_llm(packed, device=devices(2), tensor_parallel_size=2)
    with pytest.raises(OnefitError, match=r"holds awq.*bitsandbytes"):
        make_llm(packed, quantization="bitsandbytes")
    with pytest.raises(OnefitError, match="AWQ cannot be saved"):
        AutoModelForCausalLM.from_pretrained(packed).save_pretrained(tmp_path / "copy")
    assert not any((tmp_path / "copy").iterdir())


def test_a_qlora_adapter_takes_a_quantised_folder_as_it_is(tiny_model, make_llm, tmp_path):
    packed, plain = folders(tiny_model(), tmp_path, AWQ, pack=by_hand)
    adapter = oracle.make_adapter(plain, tmp_path / "adapter")
    expected = oracle.torch_logprobs(oracle.torch_model(plain, adapter), IDS)
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["auto_mapping"] = {"quantization_config": {"load_in_4bit": True}}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    assert_close(oracle.our_logprobs(make_llm(PeftModel.from_pretrained(packed, adapter)), IDS), expected)


@pytest.mark.parametrize(("scheme", "shards"), [(AWQ, 1), (GPTQ, 2), (W4A16, 1)], ids=str)
def test_files_with_a_matrix_for_each_expert(tiny_model, devices, tmp_path, scheme, shards):
    def wanted(name, weight):
        return is_projection(name, weight) and "mlp.gate." not in name

    packed, plain = folders(tiny_model("qwen3_moe", moe_intermediate_size=64), tmp_path, scheme, wanted=wanted)
    assert_trains_and_samples_as(plain, packed, tmp_path, device=devices(shards), tensor_parallel_size=shards)
