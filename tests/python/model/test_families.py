"""What single families have beyond the tests that all of them pass."""

import json
import shutil

import oracle
import pytest
from huggingface_hub import snapshot_download
from oracle import assert_close

from onefit import OnefitError

(IDS,) = oracle.random_ids([100])


def edited(folder, to, **fields):
    shutil.copytree(folder, to)
    config = json.loads((to / "config.json").read_text()) | fields
    (to / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value != ...}))
    return to


@pytest.mark.parametrize(("length", "limit"), [(60, None), (100, 128)])
def test_longrope_takes_its_long_factors_for_a_long_max_model_len(tiny_model, device, length, limit):
    factors = {"short_factor": [1 + i / 10 for i in range(6)], "long_factor": [1.0 + i for i in range(6)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4} | factors
    folder = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    with oracle.engine(folder, device, max_model_len=limit) as llm:
        assert llm.plan.settings["max_model_len"] == (limit or 64)
        ours = oracle.our_logprobs(llm, IDS[:length])
    assert_close(ours, oracle.torch_logprobs(oracle.torch_model(folder), IDS[:length]))


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
OLMO_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.2}
_LAYER_TYPES = ("full_attention", "sliding_attention")
PROPORTIONAL = {kind: {"rope_type": "proportional", "rope_theta": 1e4} for kind in _LAYER_TYPES}
BEFORE_VERSION_5 = {"rope_parameters": ..., "layer_types": ...}


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        BEFORE_VERSION_5 | {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 500.0},
    ],
)
def test_hf_overrides_stretch_the_context_and_keep_ropes_base(tiny_model, make_llm, tmp_path, name, stored):
    folder = edited(tiny_model(), tmp_path / "stored", **stored)
    llm = make_llm(folder, max_model_len=9000, hf_overrides={name: YARN, "max_position_embeddings": 9000})
    meant = edited(tiny_model(), tmp_path / "meant", rope_parameters=YARN | {"rope_type": "yarn", "rope_theta": 500.0})
    assert_close(oracle.our_logprobs(llm, IDS), oracle.torch_logprobs(oracle.torch_model(meant), IDS))
    with pytest.raises(OnefitError, match="hf_overrides: hidden_size"):
        make_llm(folder, hf_overrides={"hidden_size": "wide"})


@pytest.mark.parametrize("family", ["gemma3", "olmo3"])
def test_rope_for_no_layer_type_is_refused_where_each_type_has_its_own(tiny_model, make_llm, family):
    with pytest.raises(OnefitError, match=r"rope_parameters.*under full_attention"):
        make_llm(tiny_model(family), hf_overrides={"rope_parameters": YARN})


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3", BEFORE_VERSION_5 | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
        ("llama", BEFORE_VERSION_5 | {"rope_scaling": YARN | {"beta_fast": 8, "truncate": False}, "rope_theta": 500.0}),
        ("gemma2", BEFORE_VERSION_5 | {"query_pre_attn_scalar": ..., "final_logit_softcapping": None}),
        (
            "gemma3",
            BEFORE_VERSION_5
            | {
                "rope_scaling": {"rope_type": "linear", "factor": 2.0},
                "rope_local_base_freq": 50,
                "sliding_window_pattern": 2,
            },
        ),
        ("smollm3", BEFORE_VERSION_5 | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9}),
        ("gemma4", {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1}),
        (
            "gemma4_large",
            {"per_layer_config": ..., "global_head_dim": 32, "num_global_key_value_heads": 1} | BEFORE_VERSION_5,
        ),
        ("olmo3", {"rope_parameters": ..., "rope_scaling": OLMO_YARN, "rope_theta": 500.0}),
        ("ministral3", {"rope_parameters": ...}),
        ("ministral3", {"rope_parameters": None}),
        ("gemma4", {"rope_parameters": None}),
        ("gemma4", {"rope_parameters": PROPORTIONAL, "partial_rotary_factor": 0.5}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("granite", {"attention_multiplier": ..., "residual_multiplier": ...}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
    ],
)
def test_other_spellings_and_defaults_mean_what_they_mean_to_transformers(
    tiny_model, make_llm, tmp_path, family, fields
):
    folder = edited(tiny_model(family), tmp_path / "edited", **fields)
    assert_close(oracle.our_logprobs(make_llm(folder), IDS), oracle.torch_logprobs(oracle.torch_model(folder), IDS))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "final_logit_softcapping", 30),
        ("llama", "quantization_config", {"quant_method": "hqq"}),
        ("llama", "quantization_config", {"quant_method": "gptq", "bits": 3}),
        ("llama", "quantization_config", {"quant_method": "bitsandbytes", "load_in_8bit": True}),
        ("llama", "hidden_size", 64.5),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "enable_moe_block", True),
        ("gpt_oss", "swiglu_limit", 10),
        ("qwen3_moe", "num_experts_per_tok", 9),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 100),
        ("granite", "residual_multiplier", 0),
        ("granite4", "layer_types", ["mamba", "attention"]),
        ("granite4", "layer_types", ...),
        ("granite4", "num_local_experts", 4),
        ("granite4", "position_embedding_type", "nope"),
        ("olmo2", "clip_qkv", 8),
        ("olmo3", "partial_rotary_factor", 0.5),
        ("gpt2", "add_cross_attention", True),
    ],
)
def test_what_would_change_the_arithmetic_is_refused_by_name(tiny_model, make_llm, tmp_path, family, field, value):
    with pytest.raises(OnefitError, match=field):
        make_llm(edited(tiny_model(family), tmp_path / "edited", **{field: value}))


MIXED = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 5, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        *((family, MIXED, "layer_types") for family in ("ministral3", "phi3", "qwen3_moe")),
        *((family, {"rope_parameters": ..., "rope_scaling": YARN}, "rope_type") for family in ("gemma3", "olmo3")),
        ("olmo3", {"rope_scaling": OLMO_YARN | {"truncate": False}}, "truncate"),
    ],
)
def test_what_transformers_would_ignore_is_refused_by_name(tiny_model, make_llm, tmp_path, family, fields, named):
    """A model that was trained with it would compute something else there."""
    with pytest.raises(OnefitError, match=named):
        make_llm(edited(tiny_model(family), tmp_path / "edited", **fields))


@pytest.mark.long
@pytest.mark.parametrize("name", ["openai-community/gpt2", "ibm-granite/granite-4.0-350m"])
def test_a_real_model_writes_what_transformers_writes(device, name):
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
    with oracle.engine(folder, device, max_model_len=64) as llm:
        ids = llm.get_tokenizer().encode("The three longest rivers of Europe are")
        assert oracle.greedy(llm, [ids], 20) == [oracle.torch_greedy(oracle.torch_model(folder), ids, 20)]
