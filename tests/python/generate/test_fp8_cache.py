"""`kv_cache_dtype="fp8"`, against transformers with keys and values that are rounded alike."""

import oracle
import pytest
import torch
import transformers
from paths import MODELS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import onefit


def in_fp8(vectors):
    _, exponent = torch.frexp(vectors.abs().amax(-1, keepdim=True))
    scale = torch.exp2(exponent - 8.0)
    return (vectors / scale).to(torch.float8_e4m3fn).float() * scale


def attend_in_fp8(module, query, key, value, *arguments, **options):
    return sdpa_attention_forward(module, query, in_fp8(key), in_fp8(value), *arguments, **options)


transformers.AttentionInterface.register("rounded", attend_in_fp8)
transformers.AttentionMaskInterface.register("rounded", sdpa_mask)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma4", "qwen3_5"])
def test_prefill_and_decoding_see_rounded_keys_and_values(tiny_model, make_llm, family):
    folder = tiny_model(family)
    llm = make_llm(folder, kv_cache_dtype="fp8", max_num_batched_tokens=32, max_num_seqs=8)
    outputs = oracle.generate(llm, oracle.random_ids([3, 21, 50]), n=2, max_tokens=8, ignore_eos=True, logprobs=0)
    pairs = [(output.prompt_token_ids, each) for output in outputs for each in output.outputs]

    def errors(model):
        theirs = [oracle.torch_logprobs(model, prompt + each.token_ids)[-8:] for prompt, each in pairs]
        return (torch.cat(theirs) - torch.cat([oracle.drawn_logprobs(each) for _, each in pairs])).abs()

    rounded = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="rounded"
    )
    # A number within fp32's error of a tie may round either way, and then shifts the rest of its sequence a little.
    assert errors(rounded).median() < 1e-4
    assert errors(rounded).mean() < errors(oracle.torch_model(folder)).mean() / 10


def test_a_token_takes_half_the_bytes_and_one_for_each_scale():
    def bytes_of_a_token(**options):
        llm = onefit.LLM(MODELS / "llama-3.1-8b", target="h100", max_model_len=4096, max_num_seqs=16, **options)
        return oracle.planned(llm).parts["kv_cache"] / llm.plan.settings["kv_cache_tokens"]

    vectors = 32 * 8 * 2
    assert bytes_of_a_token() == pytest.approx(vectors * 256, rel=1e-3)
    assert bytes_of_a_token(kv_cache_dtype="fp8_e4m3") == pytest.approx(vectors * 129, rel=1e-3)


def test_another_dtype_is_refused(tiny_model, make_llm):
    with pytest.raises(onefit.OnefitError, match=r"kv_cache_dtype.*fp8_e5m2"):
        make_llm(tiny_model(), kv_cache_dtype="fp8_e5m2")


@pytest.mark.long
def test_the_perplexity_of_real_text_rises_by_under_two_percent(real_model, make_llm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    ids = tokenizer((MODELS.parent / "LICENSE").read_text() + (MODELS.parent / "README.md").read_text())["input_ids"]
    plain, rounded = (
        oracle.our_logprobs(make_llm(real_model, kv_cache_dtype=dtype, max_model_len=2049), ids[:2048])
        .mean()
        .neg()
        .exp()
        for dtype in ("auto", "fp8")
    )
    print(f"perplexity {plain:.4f}, and {rounded:.4f} with the FP8 cache")
    assert plain != rounded < 1.02 * plain
