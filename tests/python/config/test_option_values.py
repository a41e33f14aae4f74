"""What an option's value may be, what a foreign config brings, and what an unknown name is told."""

import dataclasses
import json
import math
import re

import numpy as np
import oracle
import pytest
import transformers
import trl

import onefit
from onefit import DPOConfig, GRPOConfig, LoraConfig, OnefitError, OnlineDPOConfig, SamplingParams, SFTConfig
from onefit.config.hints import advice
from onefit.config.llm import LLMConfig
from onefit.config.server import ServerConfig
from onefit.config.values import alternatives

CONFIGS = (SFTConfig, DPOConfig, GRPOConfig, OnlineDPOConfig, LoraConfig, LLMConfig, SamplingParams, ServerConfig)
ROWS = oracle.random_rows([9, 6])


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, "nan", np.float32("nan")], ids=repr)
def test_a_number_must_be_finite(config, value):
    numeric = {name for name, kind in config.types().items() if {int, float} & set(alternatives(kind))}
    numeric -= {"memory_budget"} if isinstance(value, str) else set()
    numeric -= {"max_grad_norm", "wait_for_memory"} if value in (math.inf, -math.inf) else set()
    assert numeric
    for name in numeric:
        with pytest.raises(OnefitError, match=rf"^{name}=\S+ is not supported\. Give .*number"):
            config(**{name: value})


def test_so_must_those_in_lists_and_dicts_unless_infinity_has_a_meaning():
    for config, options in (
        (GRPOConfig, {"reward_weights": [1, math.inf]}),
        (LoraConfig, {"alpha_pattern": {"q_proj": math.nan}}),
        (SamplingParams, {"logit_bias": {1: math.nan}}),
    ):
        with pytest.raises(OnefitError, match="a finite number"):
            config(**options)
    assert SFTConfig(max_grad_norm=math.inf).max_grad_norm == math.inf
    assert SamplingParams(logit_bias={1: -math.inf}).logit_bias == {1: -math.inf}


def test_arrays_are_lists_and_a_long_seed_is_exact():
    params = SamplingParams(stop_token_ids=np.array([1, 2]), stop=np.array(["a", "b"]), seed=str(2**62 + 1))
    assert (params.stop_token_ids, params.stop, params.seed) == ([1, 2], ["a", "b"], 2**62 + 1)
    assert GRPOConfig(reward_weights=np.array([0.5, 2])).reward_weights == [0.5, 2]


@pytest.mark.parametrize(
    ("config", "name", "hint"),
    [
        (SamplingParams, "stop_strings", "Use stop."),
        (SamplingParams, "guided_choice", 'Use structured_outputs={"choice": [...]}.'),
        (SamplingParams, "guided_decoding", "Use structured_outputs."),
        (SamplingParams, "max_new_tokens", "Use max_tokens."),
        (SamplingParams, "num_return_sequences", "Use n."),
        (SamplingParams, "temprature", "Did you mean temperature?"),
        (GRPOConfig, "max_new_tokens", "Use max_completion_length."),
        (OnlineDPOConfig, "max_tokens", "Use max_new_tokens."),
        (GRPOConfig, "vllm_max_model_len", "Use max_model_len."),
        (SFTConfig, "max_lenght", "Did you mean max_length?"),
        (SFTConfig, "fsdp", "tensor_parallel_size"),
        (LLMConfig, "kv_cache_memory_bytes", "Use memory_budget"),
        *((SamplingParams, name, "option-table.md") for name in ("min_k", "top_a", "typical_p", "length_penalty")),
        *((SFTConfig, name, "option-table.md") for name in ("adam_beta3", "min_steps", "max_new_tokens", "fp8")),
    ],
)
def test_a_hint_names_the_equivalent_or_nothing(config, name, hint):
    with pytest.raises(OnefitError, match=re.escape(hint)):
        config(**{name: 7})


def test_no_real_option_is_taken_for_a_typo_of_another():
    real = {name for config in CONFIGS for name in config.names()} | vars(transformers.GenerationConfig()).keys()
    guesses = {(name, advice(name, config.usable())) for config in CONFIGS for name in real - set(config.names())}
    assert len(guesses) > 300
    assert {(name, hint) for name, hint in guesses if hint and hint.startswith("Did")} == set()


def test_a_foreign_configs_own_defaults_and_added_options_count(tmp_path):
    @dataclasses.dataclass
    class Smoothed(trl.SFTConfig):
        label_smoothing_factor: float = 0.1

    @dataclasses.dataclass
    class Skipping(trl.SFTConfig):
        ignore_data_skip: bool = True

    assert SFTConfig.adopt(Smoothed(tmp_path, use_cpu=True)).label_smoothing_factor == 0.1
    with pytest.raises(OnefitError, match="ignore_data_skip=True"):
        SFTConfig.adopt(Skipping(tmp_path, use_cpu=True))
    theirs = trl.SFTConfig(tmp_path, use_cpu=True)
    theirs.memory_budget = "1GiB"
    adopted = SFTConfig.adopt(theirs)
    assert (adopted.memory_budget, adopted.max_length, adopted.bf16) == ("1GiB", theirs.max_length, True)
    assert DPOConfig.adopt(trl.DPOConfig(tmp_path, use_cpu=True, max_length=None)).max_length is None
    assert SFTConfig.adopt(transformers.TrainingArguments(tmp_path, use_cpu=True)).learning_rate == 5e-5


def weight_bytes(model, tmp_path, args=None, **options):
    trainer = onefit.SFTTrainer(model, args, train_dataset=ROWS, output_dir=tmp_path, target="h100", **options)
    return oracle.planned(trainer).parts["weights"]


def test_bf16_false_means_fp32_unless_a_dtype_is_named(tiny_model, tmp_path):
    model = tiny_model()
    half, full = (weight_bytes(model, tmp_path, dtype=dtype) for dtype in ("bfloat16", "float32"))
    assert full > 1.9 * half
    for options, expected in (
        ({}, half),
        ({"bf16": True}, half),
        ({"fp16": True}, half),
        ({"bf16": False}, full),
        ({"bf16": False, "fp16": True}, half),
        ({"bf16": False, "dtype": "bfloat16"}, half),
        ({"bf16": False, "model_init_kwargs": {"dtype": "bfloat16"}}, half),
    ):
        assert weight_bytes(model, tmp_path, **options) == expected, options
    by_default = transformers.TrainingArguments(tmp_path, use_cpu=True)
    assert weight_bytes(model, tmp_path, by_default, use_cpu=False) == full


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"accelerator_config": json.dumps({"split_batches": True})}, "split_batches"),
        ({"average_tokens_across_devices": False}, "average_tokens_across_devices"),
    ],
)
def test_what_only_matters_on_several_replicas_is_refused_there(options, name, tiny_model, tmp_path):
    theirs = trl.SFTConfig(tmp_path, use_cpu=True, **options)
    for given in (options, {"args": theirs, "use_cpu": False}):
        assert weight_bytes(tiny_model(), tmp_path, **given) > 0
        with pytest.raises(OnefitError, match=name):
            weight_bytes(tiny_model(), tmp_path, device="cuda:0,cuda:1", **given)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"group_by_length": True}, "group_by_length"),
        ({"train_sampling_strategy": "group_by_length"}, "train_sampling_strategy"),
        ({"label_names": ["targets"]}, "label_names"),
        ({"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 4}}}, "num_steps"),
        ({"accelerator_config": "absent.json"}, "accelerator_config"),
        ({"bf16": True, "fp16": True}, "fp16"),
    ],
)
def test_what_would_change_the_result_is_refused(options, name, make_sft):
    with pytest.raises(OnefitError, match=name):
        make_sft(ROWS, **options)
