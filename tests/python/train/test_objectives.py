"""Losses, their normalisers, packing, the optimiser and its schedules."""

import math

import datasets
import oracle
import pytest
import tiny
import torch
import transformers
import trl
from oracle import IN_ORDER, KEEP_GRADIENT, assert_close, assert_same_gradients, logged
from safetensors.torch import load_file, save_file

import onefit
from onefit import LoraConfig, OnefitError

ALL_LINEAR = LoraConfig(target_modules="all-linear")


@pytest.fixture
def reference(tiny_model):
    return oracle.torch_model(tiny_model())


def rows_with_labels(counts):
    return oracle.random_rows([count + 2 for count in counts], unlabelled=2)


@pytest.mark.parametrize(("batch", "accumulation"), [(4, 1), (2, 2), (1, 4)])
def test_the_loss_is_one_mean_over_the_labels_of_a_step(tiny_model, reference, device, tmp_path, batch, accumulation):
    rows = rows_with_labels([1, 3, 10, 50, 6])
    options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation, "save_steps": 1}
    options |= IN_ORDER | KEEP_GRADIENT | {"max_steps": -1, "num_train_epochs": 1, "learning_rate": 0.0}
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, **options) as trainer:
        trainer.train()
    total = -sum(oracle.torch_logprobs(reference, row["input_ids"])[1:].sum() for row in rows[:4])
    (total / 64).backward()
    short_step = oracle.torch_loss(reference, rows[4:])
    assert logged(trainer, "loss") == pytest.approx([total.item() / 64, short_step.item()], abs=1e-4)
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


def test_dft_follows_trl(tiny_model, reference, device, tmp_path):
    rows, keeper = rows_with_labels([1, 3, 10, 50]), oracle.GradientKeeper()
    options = oracle.QUIET | IN_ORDER | oracle.LAST_GRADIENT | {"loss_type": "dft"}
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, eval_rows=rows, **options) as ours:
        ours.train()
        args = trl.SFTConfig(tmp_path / "trl", **oracle.TRL_ON_CPU, **options)
        data = datasets.Dataset.from_list(rows)
        theirs = trl.SFTTrainer(reference, args, None, data, data, tiny.make_tokenizer(), callbacks=[keeper])
        theirs.train()
        oracle.assert_same_logs(ours, theirs)
        assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)
        oracle.assert_same_evaluation(ours.evaluate(), theirs.evaluate())


def test_dropout_is_the_same_however_a_step_is_split_and_unbiased(tiny_model, device, tmp_path):
    # With B zero, the gradient of B is linear in the dropped inputs, so its mean over masks is that of no dropout.
    def gradient(rate, batch=256):
        options = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 256 // batch}
        lora = LoraConfig(target_modules="all-linear", lora_dropout=rate)
        rows = oracle.random_rows([6]) * 256
        with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, lora=lora, **KEEP_GRADIENT, **options) as trainer:
            trainer.train()
        return torch.cat([each.flatten() for each in oracle.our_gradients(tmp_path).values()])

    plain, dropped = gradient(0), gradient(0.5)
    assert_close(gradient(0.5, batch=8), dropped, 1e-5)
    # One mask at this rate gives noise as large as the signal; 256 independent ones give a sixteenth.
    assert (dropped - plain).norm() / plain.norm() == pytest.approx(1 / 16, rel=0.3)


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(tiny_model, device, tmp_path):
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", lora_dropout=0.3)
    start = {name: weight.clone() for name, weight in oracle.saved_weights(adapter).items()}

    def loss_at(weights):
        save_file(weights, adapter / "adapter_model.safetensors")
        model, rows = oracle.our_model(tiny_model(), adapter), oracle.random_rows([30, 12], unlabelled=5)
        with oracle.sft_trainer(model, rows, tmp_path, device, **KEEP_GRADIENT) as trainer:
            return trainer.train().training_loss

    loss_at(start)
    gradient = {name: each.clone() for name, each in oracle.our_gradients(tmp_path).items()}
    step = 2e-4
    up, down = (loss_at({name: start[name] + sign * step * gradient[name] for name in start}) for sign in (1, -1))
    assert (up - down) / (2 * step) == pytest.approx(
        sum(each.square().sum().item() for each in gradient.values()), 5e-3
    )


def test_an_overfitted_model_stops_though_its_pad_token_is_its_end_token(tiny_model, device, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = [{"text": "abc"}, {"text": "defghij"}]
    options = oracle.QUIET | {"device": device, "learning_rate": 1e-2, "max_steps": 30, "max_model_len": 32}
    args = onefit.SFTConfig(tmp_path, **options)
    with onefit.SFTTrainer(tiny_model(), args, train_dataset=rows, processing_class=tokenizer) as trainer:
        trainer.train()
        completions = [each.outputs[0] for each in oracle.generate(trainer.llm, ["a", "d"], temperature=0)]
    assert [(each.text, each.finish_reason) for each in completions] == [("bc", "stop"), ("efghij", "stop")]


def test_packed_rows_do_not_see_each_other(tiny_model, reference, device, tmp_path):
    for seed in (1, 2):
        rows = oracle.random_rows([5], seed) + oracle.random_rows([7, 4])
        options = KEEP_GRADIENT | {"packing": True, "max_length": 16, "per_device_train_batch_size": 1}
        with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, **options) as trainer:
            trainer.train()
        apart = -sum(oracle.torch_logprobs(reference, row["input_ids"]).sum().item() for row in rows)
        assert trainer.state.epoch == 1
        assert logged(trainer, "loss") == pytest.approx([apart / 13], abs=1e-4)


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packs_are_those_of_trl(tiny_model, reference, device, tmp_path, strategy):
    rows = oracle.random_rows([5, 40, 7, 4, 12, 9, 19, 3, 7, 12, 6], unlabelled=2)
    options = IN_ORDER | {"packing": True, "packing_strategy": strategy, "max_length": 16, "learning_rate": 0.0}
    options |= {"per_device_train_batch_size": 1, "num_train_epochs": 1}
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, **options) as trainer:
        trainer.train()

    def pieces(pack):
        lengths = pack.get("seq_lengths", [len(pack["input_ids"])])
        columns = (torch.tensor(pack[name]).split(lengths) for name in ("input_ids", "labels"))
        return [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in zip(*columns, strict=True)]

    packs = trl.pack_dataset(datasets.Dataset.from_list(rows), 16, strategy)
    expected = [oracle.torch_loss(reference, pieces(pack)).item() for pack in packs]
    assert logged(trainer, "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("mode", "kept"), [("keep_start", slice(8)), ("keep_end", slice(-8, None))])
def test_truncation(tiny_model, reference, device, tmp_path, mode, kept):
    rows = oracle.random_rows([20, 5], unlabelled=3)
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, max_length=8, truncation_mode=mode) as trainer:
        loss = trainer.evaluate(rows)["eval_loss"]
    cut = [{name: values[kept] for name, values in row.items()} for row in rows]
    assert loss == pytest.approx(oracle.torch_loss(reference, cut).item(), abs=1e-4)


def test_updates_far_below_the_precision_of_bfloat16_add_up(tiny_model, device, tmp_path):
    # Every head row starts at 1.0. Those of the tokens that never come keep a gradient of one sign, so Adam moves them
    # by about the learning rate at each step; bf16 alone would round each such step away.
    model = oracle.torch_model(tiny_model(layers=1), dtype=torch.bfloat16)
    torch.nn.init.ones_(model.lm_head.weight)
    model.model.embed_tokens.weight.data.fill_(100)
    model.model.norm.weight.data.fill_(0.01)
    model.save_pretrained(tmp_path / "model")
    options = {"dtype": "auto", "max_steps": 1000, "learning_rate": 1e-5, "lr_scheduler_type": "constant"}
    rows = [{"input_ids": [1, 2]}]
    with oracle.sft_trainer(tmp_path / "model", rows, tmp_path, device, logging_steps=1000, **options) as trainer:
        trainer.train()
        trainer.save_model(tmp_path / "trained")
    head = oracle.saved_weights(tmp_path / "trained")["lm_head.weight"]
    assert head.dtype == torch.float32
    assert head[3:].float().mean() == pytest.approx(0.99, abs=2.5e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("linear", {}),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 2}),
        ("cosine_with_min_lr", {"min_lr": 2e-4}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
        ("polynomial", {"power": 2.0, "lr_end": 1e-4}),
        ("inverse_sqrt", {}),
        ("constant", {}),
        ("constant_with_warmup", {}),
    ],
)
def test_schedules_are_those_of_transformers(tiny_model, device, tmp_path, name, arguments):
    options = {"lr_scheduler_type": name, "lr_scheduler_kwargs": arguments, "learning_rate": 1e-3}
    rows = oracle.random_rows([4])
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, max_steps=14, warmup_steps=0.2, **options) as trainer:
        trainer.train()
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    (share,) = transformers.get_scheduler(name, optimizer, 3, 14, arguments).lr_lambdas
    assert logged(trainer, "learning_rate") == pytest.approx([1e-3 * share(step) for step in range(14)], abs=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_type": "cosin"}, "lr_scheduler_type"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "no argument power"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"learning_rate": math.nan}, "learning_rate"),
        ({"adam_beta2": 1.0}, "adam_beta2"),
        ({"max_steps": 0}, "no steps"),
        ({"logging_steps": 0}, "logging_steps"),
        ({"eval_strategy": "epoch"}, "eval_dataset"),
        ({"dataloader_drop_last": True}, "leaves no batch"),
        ({"max_model_len": 513}, "max_position_embeddings"),
        ({"eval_rows": oracle.random_rows([513])}, "eval_dataset has a row of 513"),
        ({"eval_rows": [{"input_ids": [1, 259]}]}, "Row 0 of eval_dataset holds the token id 259"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_run_that_cannot_work_is_refused_by_the_constructor(tiny_model, device, tmp_path, options, message):
    with pytest.raises(OnefitError, match=message):
        oracle.sft_trainer(tiny_model(), oracle.random_rows([4]), tmp_path / "out", device, **options)
    assert not (tmp_path / "out").exists()


def test_rewards_with_no_opinion_get_no_advantage(tiny_model, reference, device, tmp_path):
    (prompt,), completions = oracle.random_ids([6]), []

    def partial(completion_ids, **_):
        completions.extend(completion_ids)
        return [1, None, 3, math.nan]

    options = KEEP_GRADIENT | {"per_device_train_batch_size": 4}
    with oracle.grpo_trainer(tiny_model(), partial, [prompt], tmp_path, device, **options) as trainer:
        trainer.train()
    advantages = torch.tensor([-1, 0, 1, 0]) / (2**0.5 + 1e-4)
    sums = torch.stack([oracle.torch_logprobs(reference, prompt + ids)[-len(ids) :].sum() for ids in completions])
    (-advantages @ sums / sum(map(len, completions))).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))
    assert logged(trainer, "reward") + logged(trainer, "reward_std") == pytest.approx([2, 2**0.5])


@pytest.mark.parametrize("values", [[1, math.inf, 3, 4], [1, 2, 3]])
def test_a_bad_reward_leaves_the_weights_untouched(tiny_model, device, tmp_path, values):
    def faulty(**_):
        return values

    options = {"per_device_train_batch_size": 4, "learning_rate": 1e-2}
    with oracle.grpo_trainer(tiny_model(), [oracle.id_sum, faulty], [[1]], tmp_path, device, **options) as trainer:
        with pytest.raises(OnefitError, match="function faulty returned"):
            trainer.train()
        trainer.save_model()
    assert_close(oracle.saved_weights(tmp_path), oracle.saved_weights(tiny_model()), 0)


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
@pytest.mark.parametrize("truncation", [{}, {"top_k": 5, "top_p": 0.8, "repetition_penalty": 1.2}], ids=["all", "top"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_sampler_and_trainer_use_one_distribution(tiny_model, device, tmp_path, temperature, truncation, dropout):
    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", lora_dropout=dropout)
    model, prompts = oracle.our_model(tiny_model(), adapter), oracle.random_ids([20, 3])
    options = truncation | {"temperature": temperature, "max_steps": 1}
    with oracle.grpo_trainer(model, oracle.id_sum, prompts, tmp_path, device, **options) as trainer:
        trainer.train()
    assert logged(trainer, "clip_ratio/region_mean") == [0]
    assert (logged(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-4) == (dropout == 0)


def test_a_head_wider_than_the_tokenizer_is_masked_in_sampler_and_trainer(tiny_model, device, tmp_path):
    model = oracle.torch_model(tiny_model(vocab=321))
    model.lm_head.weight.data[300:302] = 5 * torch.tensor([[1.0], [-1.0]]) * model.lm_head.weight.data[300]
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    (prompt,), completions = oracle.random_ids([6]), []

    def reward(completion_ids, **_):
        completions.extend(completion_ids)
        return oracle.id_sum(completion_ids)

    options = {"per_device_train_batch_size": 4, "max_steps": 1}
    with oracle.grpo_trainer(tmp_path / "model", reward, [prompt], tmp_path, device, **options) as trainer:
        trainer.train()
        trainer.save_model()
    logits = torch.cat([oracle.torch_logits(model, prompt + ids)[len(prompt) - 1 : -1] for ids in completions])
    entropy = torch.distributions.Categorical(logits=logits[:, : tiny.VOCAB]).entropy().mean()
    assert logits.argmax(-1).ge(300).any()
    assert max(map(max, completions)) < tiny.VOCAB
    assert logged(trainer, "entropy") == pytest.approx([entropy.item()], abs=1e-4)
    assert logged(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-4
    assert load_file(tmp_path / "model.safetensors")["lm_head.weight"].shape == (321, 64)


def test_a_hundred_cycles_of_generation_and_update_leave_the_base_as_it_was(tiny_model, device, tmp_path):
    folder = tiny_model(dtype=torch.bfloat16)
    options = {"dtype": "auto", "max_steps": 100, "learning_rate": 1e-2, "max_completion_length": 4}
    options |= {"lora": ALL_LINEAR, "logging_steps": 100}
    untrained = {"save_strategy": "steps", "save_steps": 1, "warmup_steps": 1, "max_steps": 1}
    with oracle.grpo_trainer(folder, oracle.id_sum, [[1], [2]], tmp_path, device, **options | untrained) as trainer:
        trainer.train()  # Its one step has a learning rate of zero, so B is still zero in the checkpoint.

    class StopAtOnce(onefit.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            control.should_training_stop = True

    with oracle.grpo_trainer(folder, oracle.id_sum, [[1], [2]], tmp_path, device, **options) as trainer:
        trainer.train()
        trainer.save_merged(tmp_path / "trained")
        trainer.add_callback(StopAtOnce())
        trainer.train(tmp_path / "checkpoint-1")
        trainer.save_merged(tmp_path / "base")
    original = oracle.saved_weights(folder)
    name = "model.layers.0.mlp.up_proj.weight"
    assert not oracle.saved_weights(tmp_path / "trained")[name].equal(original[name])
    assert_close(oracle.saved_weights(tmp_path / "base"), original, 0)
