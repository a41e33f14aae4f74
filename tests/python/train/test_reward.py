"""RewardTrainer against TRL's, its files in transformers and PEFT, and what it learns."""

import json
import random

import datasets
import oracle
import peft
import pytest
import tiny
import torch
import transformers
import trl
from oracle import IN_ORDER, LAST_GRADIENT, QUIET, TRL_ON_CPU, assert_close, assert_same_gradients, logged

import onefit
from onefit import BitsAndBytesConfig, LoraConfig, OnefitError

PAIRS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, and far too low."},
    {"prompt": "A prompt that is longer:", "chosen": " yes", "rejected": " no"},
    {"prompt": "2", "chosen": " and two make four, as they always have", "rejected": " and two make five"},
    {"prompt": "Say", "chosen": " something", "rejected": " something else"},
    {"prompt": "", "chosen": "Goodbye", "rejected": "x"},
]
CHATS = [
    {
        side: [{"role": "user", "content": f"{row['prompt']}?"}, {"role": "assistant", "content": row[side]}]
        for side in ("chosen", "rejected")
    }
    | {"margin": index / 2}
    for index, row in enumerate(PAIRS)
]
SMALL = QUIET | IN_ORDER | LAST_GRADIENT | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
QLORA = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}


def make(model, output_dir, device, rows=PAIRS, **options):
    options = SMALL | {"output_dir": output_dir, "device": device, "dtype": "float32"} | options
    return onefit.RewardTrainer(model, train_dataset=rows, **options)


def torch_classifier(folder, adapter=None):
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(folder, num_labels=1, dtype=torch.float32, attn_implementation="eager")
    return (model if adapter is None else peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)).eval()


@torch.no_grad()
def torch_values(model, tokenizer):
    texts = [[row["prompt"] + row[side] + tiny.END for side in ("chosen", "rejected")] for row in PAIRS]
    return torch.tensor([[model(torch.tensor([tokenizer.encode(text)])).logits for text in pair] for pair in texts])


@pytest.mark.parametrize(
    ("family", "lora", "rows", "options"),
    [
        ("llama", False, PAIRS, {"center_rewards_coefficient": 0.3, "max_length": 36}),
        ("qwen3", True, CHATS, {}),
        ("gpt2", False, PAIRS, {"pad_token": tiny.END}),
        ("qwen3_moe", False, PAIRS, {}),
    ],
    ids=["centred", "chats with margins", "ending in padding", "experts"],
)
@pytest.mark.filterwarnings("ignore:`pad_token` is deprecated")
def test_it_follows_trl(tiny_model, device, tmp_path, family, lora, rows, options):
    torch.manual_seed(0)
    start, adapter = tmp_path / "start", tmp_path / "adapter" if lora else None
    torch_classifier(tiny_model(family)).save_pretrained(start)
    tiny.make_tokenizer().save_pretrained(start)
    if lora:
        config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="SEQ_CLS", init_lora_weights=False)
        peft.get_peft_model(torch_classifier(start), config).save_pretrained(adapter)
    keeper = oracle.GradientKeeper()
    theirs = trl.RewardTrainer(
        torch_classifier(start, adapter),
        trl.RewardConfig(tmp_path / "trl", **TRL_ON_CPU, **SMALL | options),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[1:]),
        processing_class=tiny.make_tokenizer(),
        callbacks=[keeper],
    )
    theirs.train()
    with make(
        oracle.our_model(start, adapter), tmp_path / "out", device, rows, eval_dataset=rows[1:], **options
    ) as ours:
        ours.train()
        assert ours.preview().dropped == ("max_length" in options)
        oracle.assert_same_logs(ours, theirs)
        assert_same_gradients(oracle.our_gradients(tmp_path / "out", 2), keeper.gradients)
        oracle.assert_same_evaluation(ours.evaluate(), theirs.evaluate())


@pytest.mark.parametrize("lora", [None, LoraConfig(target_modules="all-linear")], ids=["full", "lora"])
def test_a_language_model_gets_a_head_that_others_load(tiny_model, device, tmp_path, lora):
    base, tokenizer = tiny_model("llama3"), tiny.make_tokenizer()
    with make(base, tmp_path / "out", device, peft_config=lora, learning_rate=0.05) as trainer:
        before = trainer.predict(PAIRS).predictions
        trainer.train()
        values, labels, metrics = trainer.predict(PAIRS)
        trainer.save_model(tmp_path / "saved")
        trainer.save_merged(tmp_path / "merged")
        with pytest.raises(OnefitError, match="cannot generate"):
            trainer.llm.generate("a")
        with pytest.raises(OnefitError, match="Write it with save_model"):
            oracle.grpo_trainer(base, trainer.model, ["a", "b"], tmp_path / "grpo", device)
    assert 0.01 < abs(before).max() < abs(values - before).max()
    assert metrics["test_accuracy"] == pytest.approx((values.argmax(-1) == labels).mean())
    saved = torch_classifier(base, tmp_path / "saved") if lora else torch_classifier(tmp_path / "saved")
    for model in (saved, torch_classifier(tmp_path / "merged")):
        assert_close(torch.tensor(values), torch_values(model, tokenizer))
    config = json.loads((tmp_path / "merged" / "config.json").read_text())
    assert (config["architectures"], len(config["id2label"])) == (["LlamaForSequenceClassification"], 1)


@pytest.mark.parametrize("start", ["qlora", "full"])
def test_a_resumed_run_is_the_unbroken_one(tiny_model, device, tmp_path, start):
    def run(name, checkpoint=None):
        options = {"max_steps": 4, "save_steps": 2, "disable_dropout": False}
        if start == "qlora":
            options |= QLORA | {"peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.3)}
        with make(tiny_model(), tmp_path / name, device, **options) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "loss"), oracle.saved_weights(tmp_path / name / "checkpoint-4")

    oracle.assert_learns_and_resumes(run, tmp_path, device)


def test_the_smallest_plan_and_two_devices_give_the_same_gradient(tiny_model, device, devices, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    batch = {"per_device_train_batch_size": 4}
    roomy = make(tiny_model(), tmp_path / "roomy", device, **batch)
    others = {
        "tight": (device, batch | {"memory_budget": oracle.planned(roomy).minimum}),
        "replicas": (devices(2), {"per_device_train_batch_size": 2}),
        "shards": (devices(2), batch | {"tensor_parallel_size": 2}),
    }
    with roomy:
        roomy.train()
        oracle.assert_exact(roomy)
    for name, (place, options) in others.items():
        with make(tiny_model(), tmp_path / name, place, **options) as trainer:
            trainer.train()
        assert_same_gradients(oracle.our_gradients(tmp_path / name, 2), oracle.our_gradients(tmp_path / "roomy", 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 3}, "Every pair of train_dataset has a side of more than 3"),
        ({"rows": [{"chosen": "a"}]}, "row 0: expected the columns chosen and rejected"),
        ({"rows": [PAIRS[0] | {"margin": "wide"}]}, "row 0: margin"),
        ({"rows": [{"chosen_ids": [], "rejected_ids": [1]}]}, "a side with no tokens"),
        ({"center_rewards_coefficient": -1}, "center_rewards_coefficient"),
        ({"model": lambda tiny_model: tiny_model("granite")}, "transformers has no reward model of it"),
        (
            {"model": lambda tiny_model: onefit.AutoModelForCausalLM.from_pretrained(tiny_model())},
            "is a language model",
        ),
    ],
)
def test_wrong_options_and_rows_are_refused(tiny_model, device, tmp_path, options, message):
    model = options.pop("model", lambda tiny_model: tiny_model())(tiny_model)
    with pytest.raises(OnefitError, match=message):
        make(model, tmp_path, device, **options)


@pytest.mark.long
def test_it_ranks_held_out_pairs_and_then_rewards_grpo(tiny_model, device, tmp_path):
    """It learns to prefer low token ids, and so does the policy that it rewards."""
    choose = random.Random(0)

    def pair():
        low, high = ([choose.randrange(256), choose.randrange(first, first + 128)] for first in (0, 128))
        return {"prompt": [7], "chosen": low, "rejected": high}

    rows = [pair() for _ in range(4200)]
    options = {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 1, "max_steps": 64}
    options |= {"learning_rate": 5e-3, "adam_epsilon": 1e-8, "adam_beta1": 0.9, "save_strategy": "no"}
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["embed_tokens"])
    with make(tiny_model(), tmp_path, device, rows[:4096], peft_config=lora, **options) as trainer:
        assert trainer.evaluate(rows[4096:])["eval_accuracy"] < 0.65
        trainer.train()
        assert trainer.evaluate(rows[4096:])["eval_accuracy"] > 0.85
        trainer.save_model(tmp_path / "critic")

    def last_id(completion_ids, **_):
        return [ids[-1] for ids in completion_ids]

    options = {"max_completion_length": 2, "per_device_train_batch_size": 64, "num_generations": 16, "max_steps": 30}
    options |= {"learning_rate": 1e-2, "lr_scheduler_type": "constant", "reward_weights": [1, 0]}
    sources = [str(tmp_path / "critic"), last_id]
    with oracle.grpo_trainer(tiny_model(), sources, [[7]] * 4, tmp_path / "grpo", device, **options) as grpo:
        grpo.train()
    ids = logged(grpo, "rewards/last_id/mean")
    assert ids[0] > 110 and ids[-1] < 80
