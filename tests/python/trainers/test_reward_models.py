"""Sequence classifiers that score completions inside the engine."""

import datasets
import oracle
import pytest
import tiny
import torch
import transformers
import trl
from any_trainer import make_trainer
from editing import fields_of, tensors_of
from messages import tool, user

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


WITHOUT_CLASSIFIER = (
    "lfm2",
    "gemma4",
    "gemma4_large",
    "granite",
    "granite4",
    "granitemoe",
    "qwen3_5_moe",
    "gemma4_moe",
)


@pytest.mark.parametrize("family", [each for each in tiny.FAMILIES if each not in WITHOUT_CLASSIFIER])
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


@pytest.mark.parametrize(("in_config", "in_tokenizer"), [(None, None), (None, tiny.END), (tiny.END_ID, tiny.PAD)])
def test_the_pad_id_comes_from_the_tokenizer_as_in_trl(in_config, in_tokenizer, tiny_model, tmp_path, device):
    critic, tokenizer = tmp_path / "critic", tiny.make_tokenizer()
    make_classifier(tiny_model(), critic)
    tokenizer.pad_token, tokenizer.chat_template = (
        in_tokenizer,
        "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
    )
    tokenizer.save_pretrained(critic)
    with fields_of(critic / "config.json") as config:
        config["pad_token_id"] = in_config
    prompts = [[{"role": "user", "content": text}] for text in PROMPTS]
    args = trl.GRPOConfig(tmp_path / "trl", **oracle.TRL_ON_CPU)
    theirs = trl.GRPOTrainer(str(tiny_model()), str(critic), args, datasets.Dataset.from_dict({"prompt": prompts}))

    def expected(prompts, completions, **columns):
        chats = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        inputs = theirs.reward_processing_classes[0].apply_chat_template(chats, padding=True, return_tensors="pt")
        with torch.no_grad():
            return theirs.reward_funcs[0](**inputs).logits[:, 0].tolist()

    with oracle.grpo_trainer(
        tiny_model(), [str(critic), expected], prompts, tmp_path / "out", device, max_steps=1
    ) as ours:
        ours.train()
    (mean,) = oracle.logged(ours, "rewards/critic/mean")
    assert [mean] == pytest.approx(oracle.logged(ours, "rewards/expected/mean"), abs=1e-4)


def test_a_reward_model_reads_the_system_turn_the_tools_and_the_variables(tiny_model, tmp_path, training_options):
    reference, tokenizer = make_classifier(tiny_model(), critic := tmp_path / "critic"), tiny.make_tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE + "{{ mood }}{{ tone }}"
    tokenizer.save_pretrained(critic)
    row = {"system": "Be", "prompt": [user("Hi")], "tools": [tool("f", "x")], "chat_template_kwargs": {"mood": "glad"}}

    def expected(completions, **_):
        chats = [[{"role": "system", "content": "Be"}, user("Hi"), *completion] for completion in completions]
        inputs = tokenizer.apply_chat_template(
            chats, row["tools"], padding=True, return_tensors="pt", mood="glad", tone="dry"
        )
        with torch.no_grad():
            return reference(**inputs).logits[:, 0].tolist()

    options = {"reward_funcs": [critic, expected], "chat_template_kwargs": {"tone": "dry"}, "max_steps": 1}
    with make_trainer("grpo", tiny_model(), [row], **training_options | options) as trainer:
        trainer.train()
    (mean,) = oracle.logged(trainer, "rewards/critic/mean")
    assert [mean] == pytest.approx(oracle.logged(trainer, "rewards/expected/mean"), abs=1e-4)


def test_what_a_reward_models_template_would_lose_is_refused_at_the_start(tiny_model, tmp_path, training_options):
    def double(x: int) -> int:
        """Doubles.

        Args:
            x: A number.
        """
        return 2 * x

    make_classifier(tiny_model(), critic := tmp_path / "critic")
    (critic / "chat_template.jinja").write_text(
        "{{ tools }}{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    )
    row, options = {"prompt": [user("Hi")]}, training_options | {"reward_funcs": critic}
    with pytest.raises(onefit.OnefitError, match=r"row 1, for the reward model critic.*message 0 \(system"):
        make_trainer("grpo", tiny_model(), [row, row | {"system": "Be"}], **options)
    with pytest.raises(onefit.OnefitError, match=r"reward model critic.*leaves out the tool_calls"):
        make_trainer("grpo", tiny_model(), [row], tools=[double], **options)


@pytest.mark.parametrize("kind", ["grpo", "online_dpo"])
def test_an_input_that_would_be_too_long_is_refused_at_the_start(kind, tiny_model, tmp_path, training_options):
    make_classifier(tiny_model(max_position_embeddings=32), critic := tmp_path / "critic")
    short, options = [{"prompt": "a"}] * 300, training_options | {"reward_funcs": critic}
    make_trainer(kind, tiny_model(), [*short, {"prompt": "a" * 27}], **options).close()
    for train, evaluation in (([*short, {"prompt": "a" * 30}], None), (short, [{"prompt": "a" * 30}])):
        with pytest.raises(onefit.OnefitError, match=r"takes 32 tokens, but .* has 35"):
            make_trainer(kind, tiny_model(), train, eval_dataset=evaluation, **options)


def test_the_plan_has_room_for_a_prompt_that_is_cut_only_for_the_policy(tiny_model, tmp_path, training_options):
    make_classifier(tiny_model(), critic := tmp_path / "critic")
    options = training_options | {"reward_funcs": critic, "max_prompt_length": 2, "max_steps": 1}
    with make_trainer("grpo", tiny_model(), [{"prompt": "a" * 200}], **options) as trainer:
        assert trainer.train().global_step == 1


def test_nothing_of_a_reward_model_is_passed_over(tiny_model, tmp_path, device):
    def train(critic):
        with oracle.grpo_trainer(tiny_model(), str(critic), PROMPTS, tmp_path / "out", device, max_steps=1) as trainer:
            trainer.train()

    make_classifier(tiny_model(), critic := tmp_path / "critic")
    with tensors_of(critic) as tensors:
        tensors["score.bias"] = torch.ones(1)
    with pytest.raises(onefit.OnefitError, match=r"score\.bias"):
        train(critic)
    with pytest.raises(onefit.OnefitError, match=r"lacks the tensor \S*score\.weight"):
        train(oracle.make_adapter(tiny_model(), tmp_path / "adapter"))


def test_a_classifiers_handle_is_no_language_model(tiny_model, tmp_path):
    handle = onefit.AutoModelForSequenceClassification.from_pretrained(tiny_model())
    args = {"output_dir": tmp_path, "train_dataset": [{"prompt": "a"}]}
    for use in (
        lambda: onefit.LLM(handle),
        lambda: onefit.SFTTrainer(handle, **args),
        lambda: onefit.SFTTrainer(handle, peft_config=onefit.LoraConfig(), **args),
        lambda: onefit.DPOTrainer(handle, **args),
        lambda: onefit.GRPOTrainer(handle, oracle.id_sum, **args),
        lambda: onefit.OnlineDPOTrainer(handle, reward_funcs=oracle.id_sum, **args),
        lambda: onefit.LLM(onefit.get_peft_model(handle, onefit.LoraConfig())),
        lambda: handle.generate([[1]]),
    ):
        with pytest.raises(onefit.OnefitError, match="opened for sequence classification"):
            use()
