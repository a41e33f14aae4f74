"""Speculative decoding gives the tokens that plain decoding gives, which other tests hold to transformers."""

import shutil

import oracle
import pytest
import tiny
import torch
from cache_checks import llm_with_share_of_cache
from safetensors.torch import load_file, save_file

from onefit import LoRARequest, OnefitError, SamplingParams

NGRAM = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
MTP = {"method": "mtp", "adaptive": False}
PROMPTS = [*oracle.random_ids([37, 1, 70], vocab=6), [3, 4] * 8]
# Two models agree often enough at a high temperature, since they share their random numbers.
PLAIN = [{"temperature": 0}, {"temperature": 1.5, "n": 2}, {"temperature": 0.6, "top_k": 2}, {"top_p": 0.5, "n": 2}]
STEERED = [
    {"temperature": 2, "presence_penalty": 0.3, "frequency_penalty": 0.05, "repetition_penalty": 1.1},
    {"allowed_token_ids": [1, 2, 3], "bad_words": ["\x01\x01"], "n": 2},
    {"logit_bias": {tiny.END_ID: 7, 1: 8, 2: 8}, "min_tokens": 20, "stop": ["\x02\x02\x02\x02"]},
    {"structured_outputs": {"regex": "(ab|aac){12}"}, "temperature": 3},
]


def by_model(folder, **options):
    return {"model": folder, "adaptive": False} | options


def completions_of(llm, kinds, prompts=PROMPTS, **options):
    params = [SamplingParams(seed=seed, max_tokens=40, logprobs=2, **kind) for seed, kind in enumerate(kinds)]
    return [each for output in llm.generate(prompts, params, use_tqdm=False, **options) for each in output.outputs]


def acceptance(completions):
    return sum(each.num_accepted_tokens for each in completions) / sum(each.num_draft_tokens for each in completions)


def assert_same(drafted, plain):
    assert 0 < acceptance(drafted) < 1
    for ours, theirs in zip(drafted, plain, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert [list(each) for each in ours.logprobs] == [list(each) for each in theirs.logprobs]
        oracle.assert_close(oracle.drawn_logprobs(ours), oracle.drawn_logprobs(theirs))


def with_mtp_head(folder, to, family="qwen3_5", vocab=tiny.VOCAB, **config):
    """A copy of a Qwen3.5 with a head, and the layer, the last norm and the other tensors of that as torch has them."""
    one_layer = tiny.make_model(to / "head", family, layers=1, full_attention_interval=1, vocab=vocab, **config)
    torch.manual_seed(0)
    rest = {"fc": torch.randn(64, 128) / 10} | {
        f"pre_fc_norm_{name}": torch.randn(64) / 5 for name in ("embedding", "hidden")
    }
    own = load_file(one_layer / "model.safetensors")
    tensors = {name.replace("model.", "mtp."): own[name] for name in own if "layers" in name or "model.norm" in name}
    tensors |= {f"mtp.{name}.weight": value for name, value in rest.items()}
    copy = shutil.copytree(folder, to / "model")
    save_file(load_file(copy / "model.safetensors") | tensors, copy / "model.safetensors", {"format": "pt"})
    return copy, oracle.torch_model(one_layer).model, rest


@pytest.mark.parametrize("family", ["opt", "gemma3", "gemma4", "lfm2", "qwen3_5", "gpt_oss"])
def test_a_seed_gives_the_same_tokens(family, make_llm, tiny_model):
    folder = tiny_model(family)
    plain = make_llm(folder)
    expected = completions_of(plain, PLAIN) + completions_of(plain, STEERED)
    for config in (NGRAM, by_model(tiny_model(family, seed=1), num_speculative_tokens=3)):
        llm = make_llm(folder, speculative_config=config)
        assert_same(completions_of(llm, PLAIN) + completions_of(llm, STEERED), expected)


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(family, make_llm, tiny_model):
    llm = make_llm(tiny_model(family), speculative_config=by_model(tiny_model(family)))
    completions = completions_of(llm, [kind | {"ignore_eos": True} for kind in PLAIN])
    assert acceptance(completions) == 1
    assert min(each.num_accepted_tokens for each in completions) >= 28


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@torch.no_grad()
def test_in_16_bits_drafts_add_no_error(family, make_llm, tiny_model):
    """With heads for which a GPU has its fast kernels."""
    wide = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if family == "qwen3_5" else {}
    folder, other = (tiny_model(family, head_dim=64, seed=seed, **wide) for seed in (0, 1))
    reference = oracle.torch_model(folder)

    def error(config):
        llm = make_llm(folder, dtype="float16", speculative_config=config)
        outputs = oracle.generate(llm, PROMPTS, seed=0, temperature=3, max_tokens=50, ignore_eos=True, logprobs=0)
        made = [(output.prompt_token_ids, output.outputs[0]) for output in outputs]
        assert config is None or 0.2 < acceptance([each for _, each in made]) < 1
        exact = [oracle.torch_logprobs(reference, prompt + each.token_ids)[-50:] for prompt, each in made]
        return float((torch.cat([oracle.drawn_logprobs(each) for _, each in made]) - torch.cat(exact)).abs().mean())

    assert error(by_model(other)) < 2 * error(None)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_the_next_turn_goes_on_from_the_accepted_state(family, make_llm, tiny_model):
    llm = make_llm(tiny_model(family), speculative_config=by_model(tiny_model(family, seed=1)))
    prompt = PROMPTS[0]
    for seed in range(3):
        (output,) = oracle.generate(llm, [prompt], seed=seed, temperature=2, max_tokens=21, ignore_eos=True, logprobs=0)
        assert output.num_cached_tokens >= (len(prompt) - 18 if seed else 0)
        oracle.assert_decoded_as_by(oracle.torch_model(tiny_model(family)), [output])
        prompt = [*prompt, *output.outputs[0].token_ids, 5]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_drafts_give_way_in_a_tight_cache(family, make_llm, tiny_model):
    folder, options = tiny_model(family), {"max_model_len": 112, "max_num_seqs": 6, "max_num_batched_tokens": 32}
    expected = completions_of(make_llm(folder, **options), PLAIN)
    for config in (NGRAM, by_model(tiny_model(family, seed=1))):
        tight = llm_with_share_of_cache(make_llm, folder, 0.12, speculative_config=config, **options)
        assert [each.token_ids for each in completions_of(tight, PLAIN)] == [each.token_ids for each in expected]


@pytest.mark.long
def test_shards_and_an_fp8_cache(make_llm, tiny_model, devices, tmp_path):
    folder, *_ = with_mtp_head(tiny_model("qwen3_5", layers=8), tmp_path)
    for options in ({"device": devices(2), "tensor_parallel_size": 2}, {"kv_cache_dtype": "fp8"}):
        expected = [each.token_ids for each in completions_of(make_llm(folder, **options), PLAIN)]
        for config in (MTP, by_model(tiny_model("qwen3_5", seed=1))):
            drafted = completions_of(make_llm(folder, speculative_config=config, **options), PLAIN)
            assert [each.token_ids for each in drafted] == expected
            assert acceptance(drafted) > 0


def test_a_draft_model_may_have_a_smaller_head(make_llm, tiny_model):
    folder, kinds = tiny_model(vocab=4096), [kind | {"logit_bias": {4000: 5, 1: 2}} for kind in PLAIN]
    drafting = make_llm(folder, speculative_config=by_model(tiny_model()))
    assert_same(completions_of(drafting, kinds), completions_of(make_llm(folder), kinds))


def test_adapters_in_one_batch(make_llm, tiny_model, tmp_path):
    kinds = [{}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}]
    paths = [oracle.make_adapter(tiny_model(), tmp_path / str(index), **kind) for index, kind in enumerate(kinds)]
    adapters = [LoRARequest(path.name, index + 1, path) for index, path in enumerate(paths)]
    plain, drafting = (make_llm(enable_lora=True, max_loras=2, speculative_config=each) for each in (None, NGRAM))
    chosen = {"lora_request": [*adapters, None, adapters[1]]}
    assert_same(completions_of(drafting, PLAIN, **chosen), completions_of(plain, PLAIN, **chosen))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_mtp_head_keeps_the_tokens(family, make_llm, tiny_model, tmp_path):
    folder, *_ = with_mtp_head(tiny_model(family), tmp_path, family)
    plain, drafting = (make_llm(folder, speculative_config=each, max_num_batched_tokens=32) for each in (None, MTP))
    for kinds in (PLAIN, STEERED):
        assert_same(completions_of(drafting, kinds), completions_of(plain, kinds))


@torch.no_grad()
def test_the_mtp_head_drafts_what_its_formula_gives(make_llm, tiny_model, tmp_path):
    """Of four tokens a random head often guesses the right one, and the counts tell which it guessed."""
    few = {"vocab": 4, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    folder, layer, rest = with_mtp_head(tiny_model("qwen3_5", **few), tmp_path, **few)
    model = oracle.torch_model(tiny_model("qwen3_5", **few))

    def normed(x, name):
        return torch.nn.functional.rms_norm(x, [64], 1 + rest[f"pre_fc_norm_{name}"], 1e-6)

    def drafts_after(ids, count):
        hidden, ids = model.model(torch.tensor([ids[:-1]])).last_hidden_state[0], list(ids)
        for _ in range(count):
            embedded = model.model.embed_tokens(torch.tensor(ids[1:]))
            inputs = torch.cat([normed(embedded, "embedding"), normed(hidden, "hidden")], 1) @ rest["fc"].T
            hidden = torch.cat([hidden, layer(inputs_embeds=inputs[None]).last_hidden_state[0, -1:]])
            ids.append(int(model.lm_head(hidden[-1]).argmax()))
            yield ids[-1]

    llm = make_llm(folder, speculative_config=MTP | {"num_speculative_tokens": 3}, skip_tokenizer_init=True)
    # They end their prefill in the same step, so that every later one has drafts.
    outputs = oracle.generate(llm, oracle.random_ids([20, 27, 36], vocab=4), temperature=0, max_tokens=24)
    for output in outputs:
        (completion,) = output.outputs
        tokens, done, drafted, accepted = completion.token_ids, 1, 0, 0
        while count := max(0, min(3, len(tokens) - done - 1)):
            drafted += count
            for draft in drafts_after(output.prompt_token_ids + tokens[:done], count):
                if draft != tokens[done]:
                    break
                done, accepted = done + 1, accepted + 1
            done += 1
        assert (completion.num_draft_tokens, completion.num_accepted_tokens) == (drafted, accepted)
    assert 0.05 < acceptance([output.outputs[0] for output in outputs]) < 0.9


def test_a_completion_drafts_from_the_others_of_its_request(make_llm):
    """One at a time, so the second finds all of the first, which has no repeats of its own."""
    llm = make_llm(speculative_config=NGRAM | {"prompt_lookup_min": 2}, max_num_seqs=1)
    (output,) = oracle.generate(llm, [[1, 2, 3]], n=2, temperature=0, presence_penalty=2, frequency_penalty=2)
    assert [each.num_accepted_tokens for each in output.outputs] == [0, 12]


def test_drafts_stop_where_they_fail_and_grow_as_the_batch_thins(make_llm, tiny_model, device):
    if not device.startswith("cpu"):
        pytest.skip("on a GPU, waiting for a step costs as much as a tiny model's step, so few drafts pay")

    def drafted(llm, count, tokens, **params):
        outputs = oracle.generate(llm, [[1, 2] * 4] * count, max_tokens=tokens, ignore_eos=True, seed=0, **params)
        return sum(output.outputs[0].num_draft_tokens for output in outputs) / count

    small = {"model": tiny_model(layers=1, seed=1)}
    assert 0 < drafted(make_llm(tiny_model(layers=8), speculative_config=small), 1, 200, temperature=0) < 40
    llm = make_llm(speculative_config={"method": "ngram"}, max_num_seqs=256)
    full, thin = (drafted(llm, count, 21, logit_bias={1: 100}) for count in (256, 1))
    assert full < 2 < 12 < thin


def test_a_draft_model_reads_a_long_prompt_only_if_enough_tokens_are_left_to_pay_for_it(make_llm, tiny_model, device):
    if not device.startswith("cpu"):
        pytest.skip("on a GPU, waiting for a step costs as much as a tiny model's step, so few drafts pay")
    llm = make_llm(tiny_model(layers=8), speculative_config={"model": tiny_model(layers=1, seed=1)}, max_model_len=512)

    def drafted(length, tokens):
        (output,) = oracle.generate(llm, oracle.random_ids([length]), max_tokens=tokens, ignore_eos=True, seed=0)
        return output.outputs[0].num_draft_tokens

    assert drafted(400, 5) == 0
    assert drafted(4, 5) > 0
    assert drafted(400, 80) > 0


def test_the_server_streams_the_same_and_counts_drafts(make_llm, serve):
    request = {"model": "base", "prompt": "abababab", "max_tokens": 30, "seed": 1, "extra_body": {"top_k": 2}}
    plain, drafting = (serve(make_llm(speculative_config=each)) for each in (None, NGRAM))
    streamed = "".join(chunk.choices[0].text for chunk in drafting.api.completions.create(stream=True, **request))
    assert streamed == plain.api.completions.create(**request).choices[0].text
    assert drafting.metric("spec_decode_num_draft_tokens_total") > 0


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
def test_rollouts_are_the_same_and_the_plan_is_exact(method, tiny_model, device, tmp_path):
    folder, *_ = with_mtp_head(tiny_model("qwen3_5"), tmp_path)
    config = {"ngram": NGRAM, "mtp": MTP, "draft_model": by_model(tiny_model("qwen3_5", seed=1))}[method]

    def rollouts(name, **options):
        seen = []

        def reward(completion_ids, **_):
            seen.extend(completion_ids)
            return oracle.id_sum(completion_ids)

        with oracle.grpo_trainer(folder, reward, PROMPTS, tmp_path / name, device, max_steps=2, **options) as trainer:
            trainer.train()
            oracle.assert_exact(trainer)
            assert ("draft_model" in oracle.planned(trainer).parts) == (name in ("draft_model", "mtp"))
        return seen

    assert rollouts(method, speculative_config=config, top_k=3) == rollouts("plain", top_k=3)


def test_what_cannot_work_is_refused(make_llm, tiny_model):
    for config, message in [
        ({"num_speculative_tokens": 3}, "give a method"),
        ({"method": "eagle"}, "method='eagle' is not supported"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens must be from 1 to 16"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 3}, "they are 5 and 3"),
        ({"method": "ngram", "lookup": 2}, "has no option lookup"),
        ({"method": "draft_model"}, "needs a model"),
        ({"model": tiny_model(vocab=4, pad_token_id=None)}, "has 4 tokens, and the model has 259"),
        ({"method": "mtp"}, "built for Qwen3.5, and this model is a llama"),
    ]:
        with pytest.raises(OnefitError, match=message):
            make_llm(speculative_config=config)
    with pytest.raises(OnefitError, match="has no MTP head"):
        make_llm(tiny_model("qwen3_5"), spec_method="mtp")
