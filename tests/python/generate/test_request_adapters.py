"""Several adapters in one batch over one base. PEFT, with each adapter alone, is the oracle."""

import shutil

import oracle
import pytest
import tiny
import torch
from packing import quantised, with_weights
from safetensors.torch import load_file, save_file

from onefit import LoRARequest, OnefitError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, prompt_logprobs=0)
KINDS = [
    {},
    {"target_modules": r".*\.0\..*_proj", "use_rslora": True},
    {"rank_pattern": {r".*\.1\..*": 11}, "alpha_pattern": {r".*\.0\..*": 3}},
]


def make_adapters(folder, to, kinds):
    """Each with other weights."""
    requests = []
    for index, options in enumerate(kinds):
        path = oracle.make_adapter(folder, to / str(index), deviation=0.1 + 0.02 * index, **options)
        requests.append(LoRARequest(str(index), index + 1, path))
    return requests


def assert_each_gets_what_peft_gives(llm, folder, adapters, lengths=(40, 3, 21)):
    """Every adapter, and the base, on the same prompts, so that a shared prefix would show."""
    prompts = oracle.random_ids(lengths)
    chosen = [each for _ in prompts for each in (*adapters, None)]
    outputs = llm.generate([ids for ids in prompts for _ in (*adapters, None)], GREEDY, lora_request=chosen)
    models = {each: oracle.torch_model(folder, each and each.lora_path) for each in set(chosen)}
    for adapter, output in zip(chosen, outputs, strict=True):
        (completion,) = output.outputs
        ours = torch.cat([oracle.prompt_logprobs(output), oracle.drawn_logprobs(completion)])
        oracle.assert_close(
            ours, oracle.torch_logprobs(models[adapter], output.prompt_token_ids + completion.token_ids)
        )
        assert completion.token_ids == oracle.torch_greedy(models[adapter], output.prompt_token_ids, 12)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_three_adapters_and_the_base_in_one_batch(family, make_llm, tiny_model, tmp_path):
    folder = tiny_model(family)
    llm = make_llm(folder, enable_lora=True, max_loras=3, max_num_seqs=12)
    assert_each_gets_what_peft_gives(llm, folder, make_adapters(folder, tmp_path, KINDS))


@pytest.mark.parametrize("family", ["llama3", "opt350", "gemma3"])
@pytest.mark.parametrize("slots", [1, 4])
def test_whole_modules_and_an_adapted_head_beside_the_base(family, slots, make_llm, tiny_model, tmp_path):
    folder = tiny_model(family)
    parts = ["final_layer_norm", "fc2"] if family == "opt350" else ["input_layernorm", "down_proj"]
    kinds = [
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": parts},
        {"target_modules": ["lm_head"]},
    ]
    llm = make_llm(folder, enable_lora=True, max_loras=slots, max_num_batched_tokens=32)
    assert_each_gets_what_peft_gives(llm, folder, make_adapters(folder, tmp_path, kinds))
    assert oracle.used(llm)["peak"] <= oracle.planned(llm).arena


def test_adapters_take_turns_in_few_slots_and_few_pages(make_llm, tiny_model, tmp_path):
    folder = tiny_model()
    adapters = make_adapters(folder, tmp_path, [*KINDS, {"modules_to_save": ["lm_head"]}])
    options = {"enable_lora": True, "max_loras": 2, "max_model_len": 64, "max_num_batched_tokens": 16}
    ample = oracle.planned(make_llm(folder, **options))
    llm = make_llm(folder, memory_budget=ample.total - ample.parts["kv_cache"] + 14 * 8192, **options)
    assert llm.plan.settings["kv_cache_tokens"] <= 256
    assert_each_gets_what_peft_gives(llm, folder, adapters, lengths=(50, 30, 45))


def test_over_four_bits(make_llm, tiny_model, tmp_path):
    stored, unpacked = quantised(tiny_model())
    plain = with_weights(tiny_model(), tmp_path / "plain", unpacked)
    adapters = make_adapters(plain, tmp_path, [{}, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}])
    llm = make_llm(with_weights(tiny_model(), tmp_path / "packed", stored), enable_lora=True, max_loras=2)
    assert_each_gets_what_peft_gives(llm, plain, adapters)


def test_the_slots_are_in_the_plan(make_llm):
    llm = make_llm(enable_lora=True, max_loras=3, max_lora_rank=16)
    widths = 2 * (128 + 96 + 96 + 128 + 3 * 160) + 64 + 259  # Inputs and outputs of all the linear modules.
    assert oracle.planned(llm).parts["adapter"] >= 3 * 16 * widths * 4
    assert (llm.plan.settings["max_loras"], llm.plan.settings["max_lora_rank"]) == (3, 16)


def test_the_prefix_cache_serves_an_adapter_until_it_is_replaced(make_llm, tiny_model, tmp_path):
    first, second = make_adapters(tiny_model(), tmp_path, [{}, {}])
    llm, (ids,) = make_llm(enable_lora=True), oracle.random_ids([40])

    def ask(adapter):
        (output,) = llm.generate(
            ids, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), lora_request=adapter
        )
        return output.num_cached_tokens, output.outputs[0].token_ids

    assert [ask(each)[0] for each in (first, None, second, first)] == [0, 0, 0, 32]
    shutil.copytree(second.lora_path, first.lora_path, dirs_exist_ok=True)
    assert ask(first) == (0, oracle.torch_greedy(oracle.torch_model(tiny_model(), second.lora_path), ids))


def test_loading_whole_modules_spares_the_prefix_cache(make_llm, tiny_model, tmp_path):
    kinds = [{"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, {}]
    adapters = [*make_adapters(tiny_model(), tmp_path, kinds), None]
    llm, prompts = make_llm(enable_lora=True, max_loras=1), oracle.random_ids([40]) * 3
    for cached in (0, 32, 32):
        outputs = llm.generate(prompts, SamplingParams(max_tokens=4), lora_request=adapters)
        assert [output.num_cached_tokens for output in outputs] == [cached] * 3


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_call_that_fails_leaves_nothing_in_the_prefix_cache_that_it_has_not_computed(
    family, make_llm, tiny_model, tmp_path
):
    """Whole modules get a pass of their own, which fails when the other prompt is scheduled and has yet to run."""
    (whole,) = make_adapters(tiny_model(family), tmp_path, [{"modules_to_save": ["lm_head"]}])
    llm, (ids,) = make_llm(tiny_model(family), enable_lora=True), oracle.random_ids([40])
    dead_end = SamplingParams(allowed_token_ids=[tiny.END_ID], min_tokens=1)
    with pytest.raises(OnefitError, match="leaves no token"):
        llm.generate([ids, [1, 2]], [SamplingParams(), dead_end], lora_request=[None, whole])
    outputs = oracle.generate(llm, [ids], temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
    oracle.assert_decoded_as_by(oracle.torch_model(tiny_model(family)), outputs)


def test_what_cannot_work_is_refused_and_harms_nothing(make_llm, tiny_model, tmp_path):
    good, wide, diverged = make_adapters(tiny_model(), tmp_path, [{}, {"rank_pattern": {"k_proj": 17}}, {}])
    (other,) = make_adapters(tiny_model("qwen3"), tmp_path / "other", [{}])
    weights = load_file(diverged.lora_path / "adapter_model.safetensors")
    weights["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"][5, 1] = torch.nan
    save_file(weights, diverged.lora_path / "adapter_model.safetensors")

    llm = make_llm(enable_lora=True)
    for request, message in [
        (wide, "rank 17 .*max_lora_rank"),
        (diverged, "up_proj.lora_B.weight holds NaN"),
        (other, "has the shape"),
        (LoRARequest("none", 9, tiny_model()), "adapter_config.json"),
        ([good, good], "1 prompts came with 2 LoRARequest"),
    ]:
        with pytest.raises(OnefitError, match=message):
            llm.generate("a", lora_request=request)
    assert_each_gets_what_peft_gives(llm, tiny_model(), [good])

    with pytest.raises(OnefitError, match="enable_lora=True"):
        make_llm().generate("a", lora_request=good)
    with pytest.raises(OnefitError, match="base model"):
        make_llm(good.lora_path, enable_lora=True)
    with pytest.raises(OnefitError, match="max_loras and max_lora_rank"):
        make_llm(enable_lora=True, max_loras=0)
