"""Sequence classifiers that score completions inside the engine."""

import oracle
import pytest
import tiny
import torch
import transformers

import onefit

PROMPTS = ["one", "and a longer second one"]


def make_classifier(source, folder, labels=1):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        source, num_labels=labels, attn_implementation="eager"
    )
    torch.nn.init.normal_(model.score.weight, std=0.3)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rewards_equal_transformers(tiny_model, tmp_path, device, family):
    reference = make_classifier(tiny_model(family), tmp_path / "critic")
    tokenizer = tiny.make_tokenizer()

    def expected(prompts, completions, **columns):
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        with torch.no_grad():
            return reference(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0].tolist()

    rewards = [str(tmp_path / "critic"), expected]
    with oracle.grpo_trainer(tiny_model(), rewards, PROMPTS, tmp_path, device, max_steps=2) as trainer:
        trainer.train()
        (usage,) = trainer.memory().values()
    for statistic in ("mean", "std"):
        theirs = oracle.logged(trainer, f"rewards/expected/{statistic}")
        assert oracle.logged(trainer, f"rewards/critic/{statistic}") == pytest.approx(theirs, abs=1e-4)

    (plan,) = trainer.plan.devices.values()
    assert plan.parts["reward_models"] >= 4 * reference.num_parameters()
    assert usage["peak"] <= plan.arena


def test_other_kinds_of_model_are_refused_by_name(tiny_model, tmp_path, device):
    make_classifier(tiny_model(), tmp_path / "three", labels=3)
    for reward, message in ((tmp_path / "three", "3 labels"), (tiny_model(), "LlamaForSequenceClassification")):
        with pytest.raises(onefit.OnefitError, match=message):
            oracle.grpo_trainer(tiny_model(), str(reward), PROMPTS, tmp_path, device)
    with pytest.raises(onefit.OnefitError, match="LlamaForCausalLM"):
        oracle.engine(tmp_path / "three", device)
