"""LFM2, whose convolutions have recurrent state. The oracle runs each row alone, since it leaks across packed ones."""

import random

import oracle
import pytest
import torch
from cache_checks import check_gradient_of_shared_prompts, llm_with_share_of_cache
from oracle import KEEP_GRADIENT, assert_close, assert_decoded_as_by, assert_same_gradients, generate
from packing import quantised, rewritten, with_weights

import onefit
from onefit import LoraConfig, OnefitError

# With so many taps the state takes three pages, and reaches back past a page of tokens.
WIDE = {"layers": 3, "conv_L_cache": 20, "conv_bias": True}
narrow_and_wide = pytest.mark.parametrize("options", [{"layers": 3}, WIDE], ids=["narrow", "wide"])
SCORED = {"ignore_eos": True, "logprobs": 0}


@pytest.fixture(autouse=True)
def _stale_state_is_nan(monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")


@narrow_and_wide
@pytest.mark.parametrize("shards", [1, 2])
def test_packed_rows_do_not_leak_into_each_other(tiny_model, devices, tmp_path, options, shards):
    folder = tiny_model("lfm2", **options)
    rows = oracle.random_rows([2, 30, 3, 2, 17, 5])
    placed = {"device": devices(shards), "tensor_parallel_size": shards, "learning_rate": 0.0, "max_model_len": 64}
    reference = oracle.torch_model(folder)
    with oracle.sft_trainer(folder, rows, tmp_path, **placed, **KEEP_GRADIENT) as trainer:
        assert trainer.plan.settings["micro_batch_tokens"] > 30
        trainer.train()
        assert_decoded_as_by(reference, generate(trainer.llm, oracle.random_ids([20, 1]), max_tokens=6, **SCORED))
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@narrow_and_wide
def test_a_shared_prompt_gets_the_gradient_of_all_its_completions(tiny_model, device, tmp_path, options):
    folder = tiny_model("lfm2", **options)
    lengths, _ = check_gradient_of_shared_prompts(folder, oracle.random_ids([25, 1, 2, 3]), tmp_path, device)
    assert min(lengths) == 1 < max(lengths)


@narrow_and_wide
def test_the_prefix_cache_hits_where_it_has_a_snapshot(tiny_model, make_llm, options):
    folder = tiny_model("lfm2", **options)
    first, second, third = oracle.random_ids([70, 70, 70], seed=4)
    llm = make_llm(folder)

    def run(prompt):
        return generate(llm, [prompt], seed=0, max_tokens=12, **SCORED)[0]

    outputs = [run(first), run(first)]
    outputs.append(run(first + outputs[0].outputs[0].token_ids + [1]))  # A next turn.
    outputs += [run(first[:40] + second[40:]), run(first[:35] + third[35:])]  # The first leaves one where it parts.
    assert [output.num_cached_tokens for output in outputs] == [0, 64, 81, 0, 32]
    assert_decoded_as_by(oracle.torch_model(folder), outputs)


@pytest.mark.parametrize(("enabled", "cached"), [(True, 32), (False, 0)])
def test_prompts_of_one_step_are_prefilled_once_and_forked(tiny_model, make_llm, enabled, cached):
    folder = tiny_model("lfm2", **WIDE)
    one, other = oracle.random_ids([40, 33])
    outputs = generate(
        make_llm(folder, enable_prefix_caching=enabled), [one, one, other, one, other], n=2, max_tokens=5, **SCORED
    )
    assert [output.num_cached_tokens for output in outputs] == [0, cached, 0, cached, cached]
    assert_decoded_as_by(oracle.torch_model(folder), outputs)


@pytest.mark.parametrize(("seed", "chunk", "share"), [(0, 7, 1), (1, 33, 0.3), (2, 64, 0.3), (3, 16, 0)])
def test_chunks_preemption_and_eviction_change_no_result(tiny_model, make_llm, seed, chunk, share):
    folder = tiny_model("lfm2", **WIDE)
    choose = random.Random(seed)
    (stem,) = oracle.random_ids([50], seed)
    tails = oracle.random_ids([choose.randint(1, 20) for _ in range(12)], seed)
    prompts = [stem[: choose.choice([0, 16, 33, 50])] + tail for tail in tails]
    options = {"max_model_len": 96, "max_num_seqs": 6, "max_num_batched_tokens": chunk, "max_logprobs": 0}
    llm = llm_with_share_of_cache(make_llm, folder, share, **options)
    assert_decoded_as_by(oracle.torch_model(folder), generate(llm, prompts, n=2, max_tokens=25, **SCORED))


def test_a_four_bit_base(tiny_model, make_llm, tmp_path):
    folder = tiny_model("lfm2")
    stored, unpacked = quantised(folder)
    (ids,) = oracle.random_ids([40])
    ours = oracle.our_logprobs(make_llm(with_weights(folder, tmp_path / "stored", stored)), ids)
    assert_close(
        ours, oracle.torch_logprobs(oracle.torch_model(with_weights(folder, tmp_path / "dense", unpacked)), ids)
    )


def test_liquids_own_spelling_of_the_config_and_a_merge_that_unties_the_head(tiny_model, device, tmp_path):
    source = tiny_model("lfm2", tie_word_embeddings=True)
    dropped = ("layer_types", "rope_parameters", "tie_word_embeddings")
    folder = rewritten(source, tmp_path / "base", dropped, block_ff_dim=150, intermediate_size=7, tie_embedding=True)
    (ids,) = oracle.random_ids([40])
    options = {"lora": LoraConfig(target_modules=["lm_head", "in_proj"]), "learning_rate": 1e-2, "max_model_len": 64}
    with oracle.sft_trainer(folder, [{"input_ids": ids}], tmp_path / "out", device, **options) as trainer:
        assert_close(oracle.our_logprobs(trainer.llm, ids), oracle.torch_logprobs(oracle.torch_model(folder), ids))
        trainer.train()
        trainer.save_merged(tmp_path / "merged")
        merged = oracle.torch_model(tmp_path / "merged")
        assert_close(oracle.our_logprobs(trainer.llm, ids), oracle.torch_logprobs(merged, ids))
    assert not torch.equal(merged.lm_head.weight, merged.model.embed_tokens.weight)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_filter_trained_whole_before_any_lora(tiny_model, device, tmp_path):
    folder = tiny_model("lfm2")
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", ["w2"], modules_to_save=["conv.conv"])
    rows = oracle.random_rows([20, 9])
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **KEEP_GRADIENT) as trainer:
        trainer.train()
    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize(
    ("field", "value"),
    [("layer_types", ["conv", "conv"]), ("layer_types", ["mamba", "full_attention"]), ("conv_L_cache", 1)],
)
def test_what_is_not_built_is_refused_by_name(tiny_model, make_llm, tmp_path, field, value):
    with pytest.raises(OnefitError, match=field):
        make_llm(rewritten(tiny_model("lfm2"), tmp_path / "edited", **{field: value}))


def test_lora_needs_its_targets_named_as_in_peft(tiny_model, tmp_path):
    with pytest.raises(OnefitError, match=r"no default target_modules.*in_proj"):
        onefit.SFTTrainer(
            tiny_model("lfm2"), train_dataset=[{"text": "a"}], peft_config=LoraConfig(), output_dir=tmp_path
        )
