"""Qwen3.5 and its recurrent state. The oracle runs each row alone, since it leaks across packed ones."""

import random

import oracle
import pytest
import tiny
import torch
import transformers
from cache_checks import check_gradient_of_shared_prompts, llm_with_share_of_cache
from oracle import KEEP_GRADIENT, assert_close, assert_decoded_as_by, assert_same_gradients, generate
from packing import quantised, rewritten, with_weights
from paths import MODELS

import onefit
from onefit import LoraConfig, OnefitError

(IDS,) = oracle.random_ids([200])
SCORED = {"ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def _stale_state_is_nan(monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")


@pytest.fixture
def folder(tiny_model):
    return tiny_model("qwen3_5", layers=3)


@torch.no_grad()
def test_the_tiny_models_state_lasts_over_several_chunks(folder):
    """Otherwise no test would see what one chunk of 64 tokens hands to the next."""
    mixer = oracle.torch_model(folder).model.layers[0].linear_attn
    inputs = torch.randn(1, 200, 64, generator=torch.Generator().manual_seed(0))
    assert (mixer(inputs)[0, -1] - mixer(inputs[:, 64:])[0, -1]).abs().max() > 0.01


@pytest.mark.parametrize("shards", [1, 2])
def test_packed_rows_do_not_leak_into_each_other(folder, devices, tmp_path, shards):
    rows = oracle.random_rows([2, 140, 3, 2, 65, 5])
    placed = {"device": devices(shards), "tensor_parallel_size": shards, "learning_rate": 0.0, "max_model_len": 256}
    reference = oracle.torch_model(folder)
    with oracle.sft_trainer(folder, rows, tmp_path, **placed, **KEEP_GRADIENT) as trainer:
        assert trainer.plan.settings["micro_batch_tokens"] > 140
        trainer.train()
        assert_decoded_as_by(reference, generate(trainer.llm, oracle.random_ids([70, 1]), max_tokens=6, **SCORED))
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))
    assert_close(oracle.saved_weights(tmp_path / "checkpoint-1"), oracle.saved_weights(folder), 0)


def test_a_shared_prompt_gets_the_gradient_of_all_its_completions(folder, device, tmp_path):
    lengths, settings = check_gradient_of_shared_prompts(folder, oracle.random_ids([140, 1, 2, 3]), tmp_path, device)
    assert settings["micro_batch_tokens"] < 4 * 140
    assert min(lengths) < 3 < max(lengths)


@pytest.mark.parametrize(("chunk", "share"), [(2, 1), (33, 0.3), (128, 0)])
def test_chunks_forks_preemption_and_eviction_change_no_result(folder, make_llm, chunk, share):
    choose = random.Random(chunk)
    tails = oracle.random_ids([choose.randint(1, 20) for _ in range(8)], chunk)
    prompts = [IDS[: choose.choice([0, 16, 33, 140])] + tail for tail in tails]
    options = {"max_model_len": 192, "max_num_seqs": min(6, chunk), "max_num_batched_tokens": chunk, "max_logprobs": 0}
    llm = llm_with_share_of_cache(make_llm, folder, share, **options)
    outputs = generate(llm, prompts, n=2, max_tokens=25, **SCORED)
    assert share < 1 or any(output.num_cached_tokens for output in outputs)
    assert_decoded_as_by(oracle.torch_model(folder), outputs)


def test_a_four_bit_base(folder, make_llm, tmp_path):
    stored, unpacked = quantised(folder)
    outputs = generate(make_llm(with_weights(folder, tmp_path / "stored", stored)), [IDS], max_tokens=5, **SCORED)
    assert_decoded_as_by(oracle.torch_model(with_weights(folder, tmp_path / "dense", unpacked)), outputs)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("whole", ["conv1d", "linear_attn"])
def test_parts_of_the_mixer_trained_whole_before_any_lora(folder, device, make_llm, tmp_path, whole):
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", ["down_proj"], modules_to_save=[whole])
    rows = oracle.random_rows([70, 9])
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **KEEP_GRADIENT) as trainer:
        trainer.train()
    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


def test_the_decay_stays_in_fp32_beside_weights_of_16_bits(folder, make_sft, tmp_path):
    trainer = make_sft(
        [{"input_ids": IDS}], folder, dtype="bfloat16", peft_config=LoraConfig(target_modules="all-linear")
    )
    trainer.save_merged(tmp_path / "merged")
    saved, stored = oracle.saved_weights(tmp_path / "merged"), oracle.saved_weights(folder)
    for name in ("model.layers.0.linear_attn.A_log", "model.layers.0.linear_attn.dt_bias"):
        assert torch.equal(saved[name], stored[name])


def test_the_text_model_as_transformers_saves_it_out_of_a_wrapper(folder, make_llm, tmp_path):
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny.make_wrapper(tmp_path / "whole", folder, "qwen3_5"))
    text.save_pretrained(tmp_path / "text")
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "text"), IDS), oracle.torch_logprobs(text, IDS))


YARN = {"rope_type": "yarn", "rope_theta": 1e7, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    "fields",
    [
        {"drop": ["layer_types", "rope_parameters", "partial_rotary_factor"], "full_attention_interval": 2},
        {"rope_parameters": YARN | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
        {"output_gate_type": "swish", "attn_output_gate": True, "mamba_ssm_dtype": "float32"},
    ],
)
def test_other_spellings_and_defaults_mean_what_they_mean_to_transformers(folder, make_llm, tmp_path, fields):
    copy = rewritten(folder, tmp_path / "edited", **fields)
    assert_close(oracle.our_logprobs(make_llm(copy), IDS), oracle.torch_logprobs(oracle.torch_model(copy), IDS))


def test_biases_in_attention_and_other_sizes_of_linear_attention(tiny_model, make_llm):
    folder = tiny_model("qwen3_5", attention_bias=True, linear_conv_kernel_dim=2, linear_num_key_heads=1)
    assert_decoded_as_by(oracle.torch_model(folder), generate(make_llm(folder), [IDS], max_tokens=5, **SCORED))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("layer_types", ["linear_attention"] * 3),
        ("layer_types", ["linear_attention", "full_attention", "sliding_attention"]),
        ("hidden_act", "gelu"),
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
        ("linear_allow_neg_eigval", True),
        ("linear_num_key_heads", 3),
        ("num_experts", 8),
    ],
)
def test_what_is_not_built_is_refused_by_name(folder, make_llm, tmp_path, field, value):
    with pytest.raises(OnefitError, match=field):
        make_llm(rewritten(folder, tmp_path / "edited", **{field: value}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, r"no default target_modules.*in_proj_qkv"),
        ({"target_modules": ["out_proj"], "modules_to_save": ["A_log"]}, 'no module is called "A_log"'),
    ],
)
def test_lora_names_modules_as_in_peft(folder, make_sft, options, cause):
    with pytest.raises(OnefitError, match=cause):
        make_sft([{"input_ids": IDS}], folder, peft_config=LoraConfig(**options))


@pytest.mark.parametrize(("size", "mib"), [("0.8b", 18), ("9b", 48), ("27b", 144)])
def test_the_plan_says_what_recurrent_state_costs_a_sequence(size, mib, caplog):
    llm = onefit.LLM(MODELS / f"qwen3.5-{size}", target="h100", max_model_len=512, max_num_seqs=4)
    assert mib < llm.plan.settings["recurrent_state_bytes"] / 2**20 < 1.07 * mib  # with the convolution's tail
    assert "no kernel on tensor cores" not in caplog.text


def test_gated_delta_net_with_no_fast_kernel_is_announced(folder, caplog):
    onefit.LLM(folder, target="h100", dtype="bfloat16", max_model_len=512)
    assert "Gated DeltaNet with these heads in bfloat16 has no kernel on tensor cores" in caplog.text
