"""Options are copied to the engine's structs by name, so a field that is missing there would drop one silently."""

import re
import typing
from types import SimpleNamespace

import pytest
import tiny
from paths import ROOT

import onefit
from onefit import BitsAndBytesConfig, LoraConfig, SamplingParams, _core
from onefit.config.llm import LLMConfig
from onefit.config.values import alternatives
from onefit.inference.sampling import SamplingCompiler

# The engine never sees these.
ACTED_ON_IN_PYTHON = {
    *("distributed_executor_backend", "trust_remote_code"),
    # Loading, and the tokenizer.
    *("revision", "hf_token", "download_dir", "tokenizer", "tokenizer_revision", "use_tqdm_on_load"),
    *("generation_config", "override_generation_config", "detokenize", "skip_special_tokens"),
    *("include_stop_str_in_output", "pad_token", "chat_template", "chat_template_path", "chat_template_kwargs"),
    # Short forms of `speculative_config`.
    *("spec_method", "spec_model", "spec_tokens"),
    # Data.
    *("dataset_text_field", "completion_only_loss", "assistant_only_loss"),
    # Images, which these rows lack.
    *("limit_mm_per_prompt", "mm_processor_kwargs", "allowed_media_domains", "allowed_local_media_path"),
    *("freeze_vision_tower", "freeze_multi_modal_projector"),
    # Logs, trackers and the hub.
    *("log_level", "disable_tqdm", "report_to", "run_name", "project", "logging_dir", "trackio_space_id"),
    *("log_completions", "num_completions_to_print", "log_unique_prompts"),
    *("push_to_hub", "hub_model_id", "hub_strategy", "hub_private_repo", "hub_revision", "hub_token"),
    # An argument of `train`, and settings that are only checked.
    *("resume_from_checkpoint", "accelerator_config", "average_tokens_across_devices"),
}
# Every value of these means the same.
ONE_MEANING = {"LoraConfig.peft_type", "LoraConfig.task_type", "LoraConfig.layers_pattern"}
ONE_MEANING |= {"BitsAndBytesConfig.quant_method"}

# Values that the annotation alone does not give.
VALUES = {
    "device": "cpu:1",
    "generation_device": "cpu:1",
    "target": "h100",
    "dtype": "bfloat16",
    "load_format": "dummy",
    "bf16": False,
    "optim": "adamw_8bit",
    "generation_batch_size": 24,
    "eos_token": tiny.PAD,
    "model_init_kwargs": {"dtype": "bfloat16"},
    "hf_overrides": {"rms_norm_eps": 0.5},
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    "quantization_config": {"load_in_4bit": True},
    "generation_kwargs": {"min_tokens": 1},
    "structured_outputs": {"regex": "a"},
    "logit_bias": {1: 1.0},
    "rank_pattern": {"q_proj": 2},
    "trainable_token_indices": {"lm_head": [1]},
}


def other_value(name, kind, default):
    if name in VALUES:
        return VALUES[name]
    first = alternatives(kind)[0]
    if typing.get_origin(first) is typing.Literal:
        return next(each for each in typing.get_args(first) if each not in (default, "chunked_nll"))
    if typing.get_origin(first) is list:
        return [other_value(name, typing.get_args(first)[0], None)]
    if typing.get_origin(first) is dict:
        return {"key": 0.375}
    return {bool: not default, int: 7, float: 0.375, str: "other"}[first]


def fields(value, path=""):
    """The leaves of nested structs, by their path."""
    if type(value).__module__ == _core.__name__:
        names = [name for name in dir(value) if isinstance(getattr(type(value), name), property)]
        return {key: leaf for name in names for key, leaf in fields(getattr(value, name), f"{path}.{name}").items()}
    if isinstance(value, list | tuple) and any(type(each).__module__ == _core.__name__ for each in value):
        return {key: leaf for at, each in enumerate(value) for key, leaf in fields(each, f"{path}.{at}").items()}
    return {path: "a function" if callable(value) else value}


class Called(Exception):
    """Its arguments are the structs that the engine was given."""


@pytest.fixture
def structs_for(monkeypatch, tiny_model):
    """Gives the fields that reach the engine when a config has these options. Nothing is planned."""
    model, tokenizer = tiny_model(), tiny.make_tokenizer()
    compiler = SamplingCompiler(tokenizer)

    def stop(*arguments):
        raise Called(*arguments[:4])

    def trainer(kind, row, **arguments):
        def make(**options):
            tokenizer.eos_token = tiny.END
            kind(model, train_dataset=[row], processing_class=tokenizer, **arguments, **options)

        return make

    def reward(completions, **_):
        return [0.0] * len(completions)

    def online_dpo(**options):
        rewards = None if "reward_model_path" in options else reward
        trainer(onefit.OnlineDPOTrainer, {"prompt": "a"}, reward_funcs=rewards)(**options)

    monkeypatch.setitem(VALUES, "reward_model_path", str(model))
    monkeypatch.setattr(_core, "Engine", stop)
    monkeypatch.setattr(_core, "Trainer", SimpleNamespace(sft=stop, dpo=stop, grpo=stop, online_dpo=stop))
    sft = trainer(onefit.SFTTrainer, {"text": "a"})
    calls = {
        onefit.SFTConfig: sft,
        onefit.DPOConfig: trainer(onefit.DPOTrainer, {"prompt": "a", "chosen": "b", "rejected": "c"}),
        onefit.GRPOConfig: trainer(onefit.GRPOTrainer, {"prompt": "a"}, reward_funcs=reward),
        onefit.OnlineDPOConfig: online_dpo,
        LLMConfig: lambda **options: onefit.LLM(model, tokenizer=tokenizer, **options),
        LoraConfig: lambda **options: sft(peft_config=LoraConfig(**options)),
        BitsAndBytesConfig: lambda **options: sft(quantization_config={"load_in_4bit": True} | options),
        SamplingParams: lambda **options: stop(compiler.compile(SamplingParams(**options))),
    }

    def structs(config, **options):
        with pytest.raises(Called) as called:
            calls[config](**options)
        return fields(called.value.args)

    return structs


TRAINING = (onefit.SFTConfig, onefit.DPOConfig, onefit.GRPOConfig, onefit.OnlineDPOConfig)


@pytest.mark.parametrize("config", [*TRAINING, LLMConfig, LoraConfig, BitsAndBytesConfig, SamplingParams])
def test_each_option_reaches_the_engine(config, structs_for):
    usual, defaults = structs_for(config), config(load_in_4bit=True) if config is BitsAndBytesConfig else config()
    assert structs_for(config) == usual
    in_python = ACTED_ON_IN_PYTHON | ({"shuffle_dataset"} if config is onefit.SFTConfig else set())
    for name, kind in config.types().items():
        if name in in_python or f"{config.__name__}.{name}" in ONE_MEANING:
            continue
        value = other_value(name, kind, getattr(defaults, name))
        given = structs_for(config, **{name: value})
        assert given != usual, f"{name}={value!r} changes nothing that the engine is given"
        namesakes = [leaf for path, leaf in given.items() if path.endswith(f".{name}")]
        forms = (value, [value], list(value.items()) if isinstance(value, dict) else value)
        assert not namesakes or any(str(leaf) in map(str, forms) for leaf in namesakes), name


def test_the_other_options_are_read_in_python():
    source = "".join(path.read_text() for path in (ROOT / "python" / "onefit").rglob("*.py"))
    reads = set(re.findall(r"\b(?:self|config|_?args|params)\.(?=(\w+))", source))
    assert ACTED_ON_IN_PYTHON - reads == set()
