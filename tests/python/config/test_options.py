"""No option is silently ignored: each is honoured, said to be unneeded, or refused by name."""

import dataclasses
import pickle
import re
from pathlib import Path

import numpy as np
import option_table
import peft
import pytest
import tiny
import torch
import transformers
from paths import ROOT

import onefit
from onefit import DoesNotFit, GRPOConfig, LoraConfig, OnefitError, SamplingParams, SFTConfig, SFTTrainer
from onefit.config.llm import LLMConfig
from onefit.config.server import ServerConfig

ROWS = [{"text": "one two"}, {"text": "three"}]
TWINS = option_table.TRAINERS | {LoraConfig: peft.LoraConfig}


@pytest.fixture(params=TWINS, ids=lambda ours: ours.__name__)
def twins(request):
    """One of our configs, and the class that it stands in for."""
    return request.param, TWINS[request.param]


def test_every_option_of_the_original_has_an_answer(twins):
    ours, theirs = twins
    assert {field.name for field in dataclasses.fields(theirs) if field.init} - set(ours.names()) == set()


def test_defaults_are_those_of_the_original(twins):
    ours, theirs = twins
    filled_in_later = {"output_dir", "peft_type", "precompute_ref_log_probs"}
    defaults = {field.name: field.default for field in dataclasses.fields(theirs) if field.name not in filled_in_later}
    honoured = {name: default for name, default in defaults.items() if name in ours.types()}
    different = {
        name for name, default in honoured.items() if default not in (None, dataclasses.MISSING, getattr(ours(), name))
    }
    assert different == {"max_length"} & honoured.keys()  # Ours cuts no row.
    ours(
        **{
            name: default
            for name, default in defaults.items()
            if name in ours.REFUSED and default is not dataclasses.MISSING
        }
    )


def test_the_originals_own_object_is_taken(twins, tmp_path):
    ours, theirs = twins
    if ours is LoraConfig:
        adopted = ours.adopt(theirs(r=3, target_modules=["v_proj", "k_proj"], task_type=peft.TaskType.CAUSAL_LM))
        assert (adopted.r, adopted.target_modules) == (3, ["k_proj", "v_proj"])
    else:
        adopted = ours.adopt(theirs(tmp_path, use_cpu=True, bf16=False, learning_rate=0.5, lr_scheduler_type="cosine"))
        assert (adopted.learning_rate, adopted.lr_scheduler_type) == (0.5, "cosine")


def test_training_arguments_of_transformers_train(closing, tiny_model, tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=3)
    assert closing(SFTTrainer(tiny_model(), args, train_dataset=ROWS)).train().global_step == 3


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (SFTConfig, {"learning_rte": 1}, "no option learning_rte. Did you mean learning_rate?"),
        (GRPOConfig, {"neftune_noise_alpha": 5}, "neftune_noise_alpha=5 is not supported"),
        (SFTConfig, {"report_to": ["neptune"]}, "report_to=['neptune'] is not supported. Give 'tensorboard' or"),
        (SFTConfig, {"optim": "sgd"}, "optim='sgd' is not supported. Give 'adamw_torch_fused' or"),
        (SFTConfig, {"max_steps": 2.5}, "max_steps=2.5 is not supported. Give a whole number."),
        (SFTConfig, {"max_steps": True}, "max_steps=True"),
        (SFTConfig, {"packing": "false"}, "Give True or False."),
        (SFTConfig, {"max_length": 8, "max_seq_length": 9}, "older spelling"),
        (GRPOConfig, {"cast_lm_head_to_fp32": True}, "cast_lm_head_to_fp32=True"),
        (GRPOConfig, {"reward_weights": [1, "x"]}, "a list (each item a number)"),
        (LoraConfig, {"lora_bias": True}, "lora_bias=True"),
        (LoraConfig, {"task_type": "TOKEN_CLS"}, "task_type='TOKEN_CLS'"),
        (LLMConfig, {"pipeline_parallel_size": 2}, "pipeline_parallel_size=2"),
        (LLMConfig, {"cpu_offload_gb": 8}, "experts go to host memory by themselves"),
        (SamplingParams, {"top_k": 0.01}, "top_k=0.01"),
        (SamplingParams, {"top_p": 0}, "top_p"),
        (SamplingParams, {"n": 2**40}, "n=1099511627776 is out of range"),
        (SamplingParams, {"bad_words": ["x", " "]}, "A word cannot be blank"),
        (
            LoraConfig,
            {"init_lora_weights": "pissa"},
            "init_lora_weights='pissa' is not supported. Give True or 'gaussian'",
        ),
    ],
)
def test_a_wrong_option_is_refused_by_name(config, options, message):
    with pytest.raises(OnefitError, match=re.escape(message)):
        config(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rate": -1.0},
        {"dataset_kwargs": {"skip_prepare_dataset": True}},
        {"neftune_noise_alpha": -1.0},
        {"lr_scheduler_type": "sawtooth"},
        {"per_device_train_batch_size": 0},
        {"warmup_ratio": 2},
        {"memory_budget": "a lot"},
        {"dtype": "float64"},
        {"device": ["cpu:0", "tpu:1"]},
        {"data_collator": print},
        {"compute_loss_func": print},
        {"processing_class": "a name"},
        {"wait_for_memory": -1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_constructor_refuses_by_name(options, make_sft):
    with pytest.raises(OnefitError, match=next(iter(options))):
        make_sft(ROWS, **options)


def test_values_may_come_as_other_libraries_give_them():
    config = SFTConfig(Path("out"), learning_rate="1e-4", max_steps=np.int64(5), dtype=torch.bfloat16, seed=7.0)
    values = (config.output_dir, config.learning_rate, config.max_steps, config.dtype, config.seed)
    assert values == ("out", 1e-4, 5, "bfloat16", 7)
    assert type(config.max_steps) is type(config.seed) is int
    assert SamplingParams(stop="123", stop_token_ids=(1, 2), logit_bias={"5": 1}).given() == {
        "stop": "123",
        "stop_token_ids": [1, 2],
        "logit_bias": {5: 1.0},
    }


def test_older_spellings_work(make_sft):
    tokenizer = tiny.make_tokenizer()
    trainer = make_sft(ROWS, tokenizer=tokenizer, max_seq_length=3, max_steps=1)
    trainer.train()
    assert trainer.processing_class is tokenizer
    assert trainer.state.log_history[0]["num_tokens"] == 6
    assert LLMConfig(torch_dtype="float32").dtype == "float32"


def test_unneeded_options_are_told_in_one_line(make_sft, caplog):
    make_sft(ROWS, use_liger_kernel=True, padding_free=True, torch_compile=True)
    [line] = [message for message in caplog.messages if "Not needed" in message]
    assert all(name in line for name in ("use_liger_kernel", "padding_free", "torch_compile"))


def test_a_planned_run_cannot_change_and_leaves_the_users_config_alone(closing, tiny_model, training_options):
    args = SFTConfig(**training_options)
    trainer = closing(SFTTrainer(tiny_model(), args, train_dataset=ROWS))
    with pytest.raises(OnefitError, match="learning_rate cannot change"):
        trainer.args.learning_rate = 1.0
    args.learning_rate = 1.0
    assert trainer.args.learning_rate == 2e-5


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2 << 30), ("1.5 gb", 1_500_000_000), ("3000000000", 3 * 10**9)])
def test_a_budget_may_have_a_unit(text, size, make_sft):
    [plan] = make_sft(ROWS, memory_budget=text).plan.devices.values()
    assert plan.budget == size


def test_does_not_fit_carries_its_plan_across_processes(make_sft):
    with pytest.raises(DoesNotFit) as raised:
        make_sft(ROWS, memory_budget=1000)
    copied = pickle.loads(pickle.dumps(raised.value))
    assert not copied.plan.fits
    assert (str(copied), copied.plan) == (str(raised.value), raised.value.plan)


def test_a_live_torch_model_gets_the_fix(make_sft, tiny_model):
    with pytest.raises(OnefitError, match=re.escape(f"onefit.AutoModelForCausalLM.from_pretrained('{tiny_model()}')")):
        make_sft(ROWS, transformers.AutoModelForCausalLM.from_pretrained(tiny_model()))


def test_a_change_to_a_handles_config_is_refused_unless_it_is_harmless(tiny_model):
    config = onefit.AutoModelForCausalLM.from_pretrained(tiny_model()).config
    config.use_cache = False
    with pytest.raises(OnefitError, match=r"config\.rms_norm_eps"):
        config.rms_norm_eps = 0.1


def test_the_table_of_options_is_true():
    assert option_table.PAGE.read_text() == option_table.render()


def test_no_training_option_is_kept_that_neither_trl_nor_the_manual_has():
    manual = (ROOT / "docs" / "options.md").read_text()
    current = {"activation_checkpointing", "activation_checkpointing_kwargs"}  # Of the newest transformers.
    current = current.union(*map(option_table.fields, option_table.TRAINERS.values()))
    kept = {name for ours in option_table.TRAINERS for name in {*ours.names()} - ours.types().keys()}
    assert [name for name in sorted(kept - current) if f"`{name}`" not in manual] == []


def test_the_manual_lists_every_honoured_option():
    pages = (ROOT / "docs").glob("*.md")
    manual = "".join(page.read_text() for page in pages if page.name != "option-table.md")
    configs = (SFTConfig, GRPOConfig, onefit.DPOConfig, onefit.OnlineDPOConfig, LoraConfig, LLMConfig, SamplingParams)
    configs += (ServerConfig, onefit.RewardConfig, onefit.DistillationConfig)
    assert [name for config in configs for name in config.types() if f"`{name}`" not in manual] == []
