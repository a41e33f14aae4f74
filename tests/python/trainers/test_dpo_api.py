"""Preference data against TRL's own token ids, and DPOTrainer's interface."""

import math

import pytest
import tiny

from onefit import AutoModelForCausalLM, DPOConfig, DPOTrainer, GRPOConfig, LoraConfig, OnefitError, OnlineDPOConfig
from onefit.data.preference import PAIR_COLUMNS, PairEncoder
from onefit.data.records import read_records

ASK = [{"role": "user", "content": "Sky?"}]
BLUE, GREEN = ([{"role": "assistant", "content": colour}] for colour in ("Blue", "Green"))
FORMS = {
    "text": {"prompt": "The sky is", "chosen": " blue", "rejected": " green"},
    "text with no prompt": {"chosen": "The sky is blue", "rejected": "The sky is green"},
    "a token that spans prompt and completion": {"prompt": "a ca", "chosen": "b", "rejected": "t"},
    "messages": {"prompt": ASK, "chosen": BLUE, "rejected": GREEN},
    "messages with no prompt": {"chosen": ASK + BLUE, "rejected": ASK + GREEN},
    "tools": {"prompt": ASK, "chosen": BLUE, "rejected": GREEN, "tools": '[{"name": "look"}]'},
}
ROWS = [FORMS["text"], FORMS["messages"]]


def encode(rows, tokenizer):
    return list(PairEncoder(tokenizer).encode(read_records("train_dataset", rows, PAIR_COLUMNS)))


@pytest.fixture
def make_dpo(closing, tiny_model, training_options):
    def make(rows=ROWS, **options):
        return closing(DPOTrainer(tiny_model(), train_dataset=rows, **training_options | options))

    return make


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_trls_ids(form, tiny_model, tmp_path):
    import datasets
    import trl

    tokenizer, rows = tiny.make_tokenizer(merges=[("a", "b")]), [FORMS[form]]
    args = trl.DPOConfig(tmp_path, use_cpu=True, bf16=False)
    oracle = trl.DPOTrainer(
        str(tiny_model()), args=args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    expected = [(row["prompt_ids"], row["chosen_ids"], row["rejected_ids"]) for row in oracle.train_dataset]
    assert encode(rows, tokenizer) == expected
    assert encode(oracle.train_dataset, None) == expected


def test_a_question_repeated_as_text_beside_whole_conversations_changes_nothing():
    tokenizer, row = tiny.make_tokenizer(), FORMS["messages with no prompt"]
    assert encode([row | {"prompt": "Sky?"}], tokenizer) == encode([FORMS["messages"]], tokenizer)


@pytest.mark.parametrize("peft_config", [None, LoraConfig()], ids=["full", "lora"])
def test_training_starts_at_ln_2_and_learns_the_preference(peft_config, make_dpo, tiny_model):
    reference = AutoModelForCausalLM.from_pretrained(tiny_model())
    trainer = make_dpo(ref_model=reference, eval_dataset=ROWS, peft_config=peft_config, learning_rate=1e-2, max_steps=4)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert trainer.evaluate()["eval_rewards/accuracies"] == 1


def test_new_pairs_can_be_evaluated_while_the_reference_is_held(make_dpo):
    metrics = make_dpo(peft_config=LoraConfig()).evaluate([FORMS["tools"]], metric_key_prefix="test")
    assert metrics["test_loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": [ROWS[0], {"prompt": "a", "chosen": "b"}]}, "row 1: expected the columns chosen and rejected"),
        ({"rows": [{"prompt": "a", "chosen": "b", "rejected": GREEN}]}, "rejected must be text"),
        ({"rows": [{"chosen": BLUE, "rejected": GREEN}]}, "share no first message"),
        ({"rows": [{"chosen": [1], "rejected": [2]}]}, "row 0: prompt"),
        ({"loss_type": "kto_pair"}, "loss_type='kto_pair'"),
        ({"loss_type": "exo_pair"}, "needs a label_smoothing above 0"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1]}, "loss_weights"),
        ({"max_prompt_length": 512}, "has no option max_prompt_length. Use max_length, which covers"),
    ],
)
def test_a_mistake_is_refused_by_the_constructor(options, message, make_dpo):
    with pytest.raises(OnefitError, match=message):
        make_dpo(**options)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (DPOConfig, "use_liger_loss use_logits_to_keep reference_free rpo_alpha max_completion_length"),
        (GRPOConfig, "vllm_dtype vllm_max_model_len wandb_log_unique_prompts vllm_enable_prefix_caching"),
        (OnlineDPOConfig, "vllm_dtype reward_model reward_processing_class"),
    ],
)
def test_names_that_trl_has_dropped_are_unknown(config, names):
    for name in names.split():
        with pytest.raises(OnefitError, match=f"has no option {name}"):
            config(**{name: None})
