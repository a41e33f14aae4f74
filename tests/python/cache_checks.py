"""What the tests of sliding windows and of recurrent state share."""

import oracle
import tiny
from oracle import KEEP_GRADIENT, assert_same_gradients


def llm_with_share_of_cache(make_llm, folder, share, **options):
    """Below a `share` of one, the KV cache cannot hold all sequences at their full length."""
    plan = oracle.planned(make_llm(folder, **options))
    budget = max(plan.minimum, plan.total - int((1 - share) * plan.parts["kv_cache"])) if share else plan.minimum
    llm = make_llm(folder, memory_budget=budget, **options)
    assert (llm.plan.settings["full_length_sequences"] < options["max_num_seqs"]) == (share < 1)
    return llm


def check_gradient_of_shared_prompts(folder, prompts, output_dir, device):
    """Holds a GRPO step to transformers on each completion alone. Gives their lengths, and the plan's settings."""
    sampled = []

    def rank(prompts, completion_ids, **_):
        sampled.extend(zip(prompts, completion_ids, strict=True))
        return [float(index % 4) for index in range(len(prompts))]

    ending = {"generation_kwargs": {"logit_bias": {tiny.END_ID: 4.0}}, "per_device_train_batch_size": 16}
    with oracle.grpo_trainer(
        folder, rank, prompts, output_dir, device, scale_rewards="none", loss_type="dapo", **ending, **KEEP_GRADIENT
    ) as trainer:
        settings = trainer.plan.settings
        trainer.train()
    lengths = [len(completion) for _, completion in sampled]
    reference = oracle.torch_model(folder)
    for index, (prompt, completion) in enumerate(sampled):
        logprob = oracle.torch_logprobs(reference, prompt + completion)[-len(completion) :].sum()
        (-(index % 4 - 1.5) * logprob / sum(lengths)).backward()
    assert_same_gradients(oracle.our_gradients(output_dir), oracle.torch_gradients(reference))
    return lengths, settings
