"""Rounding and races in 16 bits, which only real sizes show.

In a tiny model transformers' two passes mostly round alike, and a layer's kernels neither fill the card nor overlap.
"""

import shutil

import oracle
import pytest
import tiny
import torch
import transformers
from oracle import generate
from paths import MODELS

from onefit import LoraConfig

ROWS = (1, 4, 8, 16, 40)
SCORED = {"ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def needs_a_gpu(device, tmp_path):
    if device == "cpu":
        pytest.skip("the CPU computes in fp32")
    yield
    torch.cuda.empty_cache()
    shutil.rmtree(tmp_path)


def real_config(name, layers=None, **changes):
    """But for its vocabulary."""
    config = transformers.AutoConfig.from_pretrained(MODELS / name).get_text_config()
    config.update({"vocab_size": 4096, "bos_token_id": 1, "eos_token_id": 2, **changes})
    if layers:
        config.update({"num_hidden_layers": layers, "layer_types": config.layer_types[:layers]})
    return config


def random_model(config, folder, device, dtype):
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    tiny.randomise(model, 0)
    model.save_pretrained(folder)
    return model


def sampling_gaps(model, folder, prompts, group, length, **options):
    """The mean difference of a token's log-probability between decoding and training: ours, and transformers'."""
    options |= {"per_device_train_batch_size": len(prompts) * group, "num_generations": group, "max_steps": 1}
    options |= {"max_completion_length": length, "generation_kwargs": {"ignore_eos": True}, "dtype": "bfloat16"}
    lora = LoraConfig(r=16, target_modules="all-linear")
    device = str(model.device)
    with oracle.grpo_trainer(folder, oracle.id_sum, prompts, folder / "out", device, lora=lora, **options) as trainer:
        trainer.train()
    (ours,) = oracle.logged(trainer, "sampling/sampling_logp_difference/mean")

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would make a plan for every length of the cache.
    sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": group, "output_logits": True}
    sampling |= {"min_new_tokens": length, "max_new_tokens": length, "return_dict_in_generate": True}
    ids = torch.tensor(prompts, device=device)
    mask = torch.ones_like(ids)  # Or else it would take a prompt's random token for padding.
    made = model.generate(ids, attention_mask=mask, **sampling)
    with torch.no_grad():
        whole = model(made.sequences[:, :-1], logits_to_keep=length).logits
    gaps = [
        (cached.log_softmax(-1) - whole[:, at].float().log_softmax(-1)).gather(1, made.sequences[:, at - length, None])
        for at, cached in enumerate(made.logits)
    ]
    return ours, torch.cat(gaps).abs().mean().item()


def test_sampler_and_trainer_of_the_grpo_benchmark_differ_no_more_than_in_transformers(device, tmp_path):
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(MODELS / "qwen2-0.5b")
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(tmp_path)
    ours, theirs = sampling_gaps(model, tmp_path, oracle.random_ids([256] * 8, vocab=30000), 8, 256)
    assert 0 < ours <= theirs


@pytest.mark.parametrize(
    ("name", "layers", "changes", "gib", "most"),
    [("gemma-4-e4b", None, {"vocab_size_per_layer_input": 4096}, 14, 1), ("qwen3.5-9b", 8, {}, 6, 1.1)],
)
def test_the_gap_between_sampler_and_trainer_beside_transformers(device, tmp_path, name, layers, changes, gib, most):
    """These models magnify any difference in how prefill and the update round a prompt.

    transformers runs the delta rule in fp32 here, which our chunked kernels do not.
    """
    if torch.cuda.get_device_properties(device).total_memory < 3 * gib * 2**30:
        pytest.skip("the card has no room for the model on both sides")
    model = random_model(real_config(name, layers, **changes), tmp_path, device, "bfloat16")
    ours, theirs = sampling_gaps(model, tmp_path, oracle.random_ids([70] * 4), 4, 64, memory_budget=f"{gib}GiB")
    assert 0 < ours <= most * theirs


def test_decoding_is_within_twice_the_error_of_transformers(device, tmp_path):
    model = random_model(real_config("qwen3.5-0.8b"), tmp_path, device, "bfloat16")
    with oracle.engine(tmp_path, device, dtype="bfloat16", max_model_len=256, memory_budget="6GiB") as llm:
        batches = [generate(llm, oracle.random_ids([70] * rows, rows), max_tokens=64, **SCORED) for rows in ROWS]
    outputs = [output for batch in batches for output in batch]
    ids = torch.tensor([each.prompt_token_ids + each.outputs[0].token_ids for each in outputs], device=device)
    with torch.no_grad():
        logits = torch.stack([model.to(dtype)(ids).logits[:, 69:-1].float() for dtype in (model.dtype, torch.float32)])
    theirs, exact = logits.log_softmax(-1).take_along_dim(ids[None, :, 70:, None], -1)[..., 0].cpu()
    ours = torch.stack([oracle.drawn_logprobs(each.outputs[0]) for each in outputs])
    assert (ours - exact).abs().mean(1).max() <= 2 * (theirs - exact).abs().mean()
