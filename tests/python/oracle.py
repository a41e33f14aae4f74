"""The same numbers from transformers, PEFT and TRL, which always run on the CPU, and the means to compare them."""

import random
import re
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import onefit

QUIET = {"disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
IN_ORDER = {"train_sampling_strategy": "sequential"}
# After one step Adam's first moment is then the gradient itself, and the checkpoint holds it.
KEEP_GRADIENT = {"max_steps": 1, "adam_beta1": 0.0, "max_grad_norm": 0.0, "save_strategy": "steps"}
# The same after two steps, large ones. A large epsilon keeps Adam from blowing rounding up into whole steps.
LAST_GRADIENT = KEEP_GRADIENT | {"max_steps": 2, "learning_rate": 2e-3, "adam_epsilon": 1e-2}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
TRL_ON_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def random_ids(lengths, seed=0, vocab=256):
    generator = random.Random(seed)
    return [[generator.randrange(vocab) for _ in range(length)] for length in lengths]


def random_rows(lengths, seed=0, unlabelled=0, vocab=256):
    """Rows of token ids whose first `unlabelled` tokens stay out of the loss."""
    ids = random_ids(lengths, seed, vocab)
    return [{"input_ids": row, "labels": [-100] * unlabelled + row[unlabelled:]} for row in ids]


def torch_model(folder, adapter=None, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return (model if adapter is None else peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)).eval()


def has_experts(model):
    return any(".experts." in name for name, _ in model.named_parameters())


def make_adapter(model_folder, folder, target_modules="all-linear", deviation=0.1, **options):
    """Saves a PEFT adapter in which B is not zero, so that every matrix has a gradient."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=target_modules, task_type="CAUSAL_LM", **options)
    base = torch_model(model_folder)
    if target_modules == "all-linear" and not options and has_experts(base):
        config.target_parameters = EXPERTS
    model = peft.get_peft_model(base, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=deviation)
    model.save_pretrained(folder)
    return Path(folder)


def our_model(folder, adapter=None):
    return folder if adapter is None else onefit.PeftModel.from_pretrained(folder, adapter, is_trainable=True)


def sft_trainer(model, rows, output_dir, device, *, eval_rows=None, lora=None, callbacks=None, **options):
    args = onefit.SFTConfig(output_dir, device=device, **({"dtype": "float32"} | QUIET | options))
    return onefit.SFTTrainer(
        model, args, train_dataset=rows, eval_dataset=eval_rows, peft_config=lora, callbacks=callbacks
    )


def trained_by_trl(model, rows, output_dir, **options):
    """TRL's `SFTTrainer`, after its run on the CPU."""
    import datasets
    import tiny
    import trl

    args = trl.SFTConfig(output_dir, **TRL_ON_CPU, **QUIET, **options)
    trainer = trl.SFTTrainer(
        model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tiny.make_tokenizer()
    )
    trainer.train()
    return trainer


def grpo_trainer(
    model, rewards, prompts, output_dir, device, *, eval_prompts=None, lora=None, callbacks=None, **options
):
    small = {"dtype": "float32", "num_generations": 4, "max_completion_length": 12}
    args = onefit.GRPOConfig(output_dir, device=device, **(small | QUIET | options))
    rows, eval_rows = (given and [{"prompt": prompt} for prompt in given] for given in (prompts, eval_prompts))
    return onefit.GRPOTrainer(model, rewards, args, rows, eval_rows, peft_config=lora, callbacks=callbacks)


def id_sum(completion_ids, **_):
    """A reward that differs from one completion to the next."""
    return [sum(ids) % 7 for ids in completion_ids]


def engine(model, device, **options):
    return onefit.LLM(model, device=device, **({"dtype": "float32"} | options))


def generate(llm, prompts, **params):
    return llm.generate(prompts, onefit.SamplingParams(**params), use_tqdm=False)


def greedy(llm, prompts, max_tokens=8, **params):
    outputs = generate(llm, prompts, temperature=0, max_tokens=max_tokens, ignore_eos=True, **params)
    return [output.outputs[0].token_ids for output in outputs]


def prompt_logprobs(output):
    pairs = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    return torch.tensor([position[token].logprob for position, token in pairs])


def drawn_logprobs(completion):
    pairs = zip(completion.logprobs, completion.token_ids, strict=True)
    return torch.tensor([position[token].logprob for position, token in pairs])


def our_logprobs(llm, ids):
    """Of each token after the first."""
    return prompt_logprobs(generate(llm, [ids], max_tokens=1, prompt_logprobs=0)[0])


def torch_logits(model, ids):
    return model(torch.tensor([ids])).logits[0].float()


def torch_logprobs(model, ids):
    """Of each token after the first."""
    return torch_logits(model, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def torch_greedy(model, ids, count=8):
    ids = list(ids)
    with torch.no_grad():
        for _ in range(count):
            ids.append(int(torch_logits(model, ids)[-1].argmax()))
    return ids[-count:]


def torch_loss(model, rows):
    """The mean over all the labels of all the rows."""
    parts = [torch_logprobs(model, row["input_ids"])[torch.tensor(row["labels"][1:]) != -100] for row in rows]
    return -torch.cat(parts).mean()


def torch_gradients(model):
    trained = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    unsaved = r"(?<=_vector)\.default\.weight|\.default|\.modules_to_save"
    return {re.sub(unsaved, "", name): weight.grad.float() for name, weight in trained}


class GradientKeeper(transformers.TrainerCallback):
    """Keeps those of a TRL trainer's last step."""

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = {name: value.clone() for name, value in torch_gradients(model).items()}


def our_gradients(output_dir, step=1):
    """Of a run with `KEEP_GRADIENT`."""
    state = load_file(Path(output_dir) / f"checkpoint-{step}" / "optimizer.safetensors")
    return {name.removesuffix(".exp_avg"): value for name, value in state.items() if name.endswith(".exp_avg")}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def saved_weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_decoded_as_by(reference, outputs):
    for output in outputs:
        for completion in output.outputs:
            theirs = torch_logprobs(reference, output.prompt_token_ids + completion.token_ids)
            assert_close(drawn_logprobs(completion), theirs[-len(completion.token_ids) :])


def assert_same_logs(ours, theirs, but=frozenset()):
    """Each step's entry has all that TRL's has, with the same values."""
    for our_entry, their_entry in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        expected = {name: their_entry[name] for name in their_entry.keys() - {"step_time", *but}}
        for name, value in expected.items():
            assert our_entry[name] == pytest.approx(value, abs=1e-4, rel=1e-4), (name, our_entry[name], value)


def assert_same_evaluation(ours, theirs, but=frozenset()):
    timings = {"runtime", "samples_per_second", "steps_per_second", "model_preparation_time", "step_time"}
    expected = {name: theirs[name] for name in theirs if name.removeprefix("eval_") not in {*timings, *but}}
    assert {name: ours.get(name) for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)


def assert_same_gradients(ours, theirs):
    """Within 1e-4 times the largest element. Most are far below one, where that is stricter than 1e-4 outright."""
    largest = max(float(gradient.abs().max()) for gradient in theirs.values())
    assert largest > 1e-3
    assert_close(ours, theirs, 1e-4 * largest)


def assert_learns_and_resumes(run, tmp_path, device):
    """`run(name, checkpoint=None)` trains four steps into that folder, and gives the losses and the weights."""
    losses, weights = run("whole")
    assert losses[3] < losses[0]
    resumed_losses, resumed_weights = run("resumed", tmp_path / "whole" / "checkpoint-2")
    tolerance = 0 if device.startswith("cpu") else 1e-4
    assert resumed_losses == pytest.approx(losses, abs=tolerance, rel=0)
    assert_close(resumed_weights, weights, tolerance)


def planned(owner):
    (plan,) = owner.plan.devices.values()
    return plan


def used(owner):
    (usage,) = owner.memory().values()
    return usage


def assert_exact(owner):
    plan, usage = planned(owner), used(owner)
    assert usage["peak"] == usage["arena"] == plan.arena == sum(plan.parts.values()) == max(plan.phases.values())
    assert sum(usage["parts"].values()) == plan.arena
    assert plan.total == plan.arena + plan.overhead <= plan.budget


def resident_bytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
