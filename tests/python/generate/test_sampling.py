"""What is drawn, and that batching, chunking, caching and preemption change none of it."""

import random

import oracle
import pytest
import tiny
import torch
import transformers
from oracle import assert_close, generate, greedy
from paths import MODELS

import onefit
from onefit import LoraConfig, OnefitError, SamplingParams

(PROMPT,) = oracle.random_ids([9])


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")


@pytest.fixture(scope="module")
def reference(tiny_model):
    return oracle.torch_model(tiny_model()).requires_grad_(False)


@pytest.fixture(scope="module")
def llm(tiny_model, device):
    with oracle.engine(tiny_model(), device, max_model_len=128, max_num_seqs=32) as llm:
        yield llm


def tokens_of(outputs):
    return [[completion.token_ids for completion in output.outputs] for output in outputs]


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.4, "temperature": 1.5},
        {"min_p": 0.2},
        {"top_k": 30, "top_p": 0.7, "min_p": 0.05, "temperature": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(llm, reference, params):
    draws = 4000
    scores = oracle.torch_logits(reference, PROMPT)[-1:]
    for name, warper in [  # In vLLM's order.
        ("temperature", transformers.TemperatureLogitsWarper),
        ("min_p", transformers.MinPLogitsWarper),
        ("top_k", transformers.TopKLogitsWarper),
        ("top_p", transformers.TopPLogitsWarper),
    ]:
        scores = warper(params[name])(None, scores) if name in params else scores
    expected = draws * scores[0].softmax(-1)
    (drawn,) = tokens_of(generate(llm, [PROMPT], n=draws, max_tokens=1, seed=1, **params))
    counts = torch.tensor(drawn).flatten().bincount(minlength=tiny.VOCAB)

    assert counts[expected == 0].sum() == 0
    assert counts[expected > 20].all()
    # Pearson's statistic, over the tokens that are common enough for it, lies within five deviations of its mean.
    common = expected >= 5
    statistic, cells = ((counts - expected) ** 2 / expected)[common].sum(), common.sum()
    assert statistic < cells + 5 * (2 * cells) ** 0.5


def test_each_position_draws_afresh(llm):
    two_tokens = {"logit_bias": {65: 100, 66: 100}, "top_k": 2, "temperature": 1e3}
    (drawn,) = tokens_of(generate(llm, [PROMPT], n=32, max_tokens=100, seed=0, **two_tokens))
    changes = torch.tensor(drawn).diff().abs().float()
    assert changes.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "params",
    [
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.6},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.3},
        {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": {7: 4.0, 9: -2.0}},
    ],
    ids=str,
)
def test_penalties_steer_the_draw_and_leave_the_log_probabilities_raw(llm, reference, params):
    (prompt,) = oracle.random_ids([60])
    ids, counts = list(prompt), torch.zeros(tiny.VOCAB)
    repeat = transformers.RepetitionPenaltyLogitsProcessor(params.get("repetition_penalty", 1.0))
    for _ in range(40):
        logits = oracle.torch_logits(reference, ids)[-1]
        for token, bias in params.get("logit_bias", {}).items():
            logits[token] += bias
        logits = repeat(torch.tensor([ids]), logits[None])[0]
        logits -= params.get("presence_penalty", 0) * (counts > 0) + params.get("frequency_penalty", 0) * counts
        ids.append(int(logits.argmax()))
        counts[ids[-1]] += 1

    common = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 0}
    both = [SamplingParams(**common), SamplingParams(**common, **params)]
    plain, steered = (each.outputs[0] for each in llm.generate([prompt] * 2, both, use_tqdm=False))
    assert plain.token_ids == oracle.torch_greedy(reference, prompt, 40) != steered.token_ids == ids[60:]
    assert_close(oracle.drawn_logprobs(steered), oracle.torch_logprobs(reference, ids)[-40:])


def test_penalties_and_masks_outlast_preemption(make_llm):
    options = {"max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 4, "max_logprobs": 0}
    prompts = oracle.random_ids([5, 9, 14, 20])
    params = {"seed": 0, "max_tokens": 70, "min_tokens": 40, "frequency_penalty": 1.5, "repetition_penalty": 1.2}
    params |= {"allowed_token_ids": [*range(20), tiny.END_ID], "stop_token_ids": [3, tiny.END_ID]}
    roomy = make_llm(**options)
    plan = oracle.planned(roomy)
    tight = make_llm(memory_budget=plan.total - plan.parts["kv_cache"] // 2, **options)
    assert tight.plan.settings["max_num_seqs"] > tight.plan.settings["full_length_sequences"]
    alone = [generate(roomy, [prompt], **params)[0].outputs[0].token_ids for prompt in prompts]
    assert [output.outputs[0].token_ids for output in generate(tight, prompts, **params)] == alone
    assert all(len(ids) > 40 and 3 not in ids[:40] for ids in alone)


def test_allowed_ids_and_bad_words_give_the_text_of_transformers(llm, reference):
    allowed, words = list(b" abcdef"), []
    for _ in range(4):
        banned = [list(f"{space}{word}".encode()) for word in words for space in ("", " ")]
        prompt = torch.tensor([[*PROMPT, 0]])  # transformers would let a word start in the prompt.
        theirs = reference.generate(
            prompt,
            max_new_tokens=24,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda *_: allowed,
            bad_words_ids=banned or None,
        )[0, -24:].tolist()
        assert greedy(llm, prompt.tolist(), 24, allowed_token_ids=allowed, bad_words=words) == [theirs]
        text = bytes(theirs).decode()
        assert not any(word in text for word in words)
        words.append(text.strip()[: 3 - len(words) % 3])


def test_bad_words_narrow_a_constraint_and_leave_other_requests_alone(llm):
    params = [
        SamplingParams(n=16, seed=0, structured_outputs={"regex": "[ab]{6}"}, bad_words=["aa", "bb"]),
        SamplingParams(temperature=0, max_tokens=8, ignore_eos=True),
    ]
    narrowed, free = llm.generate([PROMPT] * 2, params, use_tqdm=False)
    assert {each.text for each in narrowed.outputs} == {"ababab", "bababa"}
    assert [free.outputs[0].token_ids] == greedy(llm, [PROMPT])


@pytest.mark.parametrize(
    ("params", "blamed"),
    [
        ({"allowed_token_ids": [97], "bad_words": ["aaa"]}, "bad_words"),
        ({"allowed_token_ids": [tiny.END_ID], "min_tokens": 1}, "allowed_token_ids"),
        ({"allowed_token_ids": [97], "structured_outputs": {"regex": "b"}}, "allowed_token_ids"),
    ],
)
def test_options_that_leave_no_token_are_named(llm, params, blamed):
    with pytest.raises(OnefitError, match=f"{blamed}: it leaves no token"):
        generate(llm, [PROMPT], **params)


def test_top_log_probabilities_and_ranks_are_each_requests_own(llm, reference):
    asked = [5, 0, 2]
    params = [SamplingParams(logprobs=count, prompt_logprobs=count, seed=3, max_tokens=6) for count in asked]
    for count, output in zip(asked, llm.generate(oracle.random_ids([50, 3, 20]), params, use_tqdm=False), strict=True):
        ids = output.prompt_token_ids + output.outputs[0].token_ids
        positions = output.prompt_logprobs[1:] + output.outputs[0].logprobs
        rows = oracle.torch_logits(reference, ids)[:-1].log_softmax(-1)
        for position, token, row in zip(positions, ids[1:], rows, strict=True):
            assert position.keys() == {token, *row.topk(count).indices.tolist()}
            for each, entry in position.items():
                assert entry.logprob == pytest.approx(row[each].item(), abs=1e-4)
                assert (row > row[each] + 1e-4).sum() < entry.rank <= (row > row[each] - 1e-4).sum()


def test_a_tiny_temperature_is_greedy_and_finite(llm):
    for temperature in (1e-4, 1e-30):
        (output,) = generate(llm, [PROMPT], temperature=temperature, max_tokens=8, logprobs=1, ignore_eos=True)
        assert [output.outputs[0].token_ids] == greedy(llm, [PROMPT])
        assert oracle.drawn_logprobs(output.outputs[0]).isfinite().all()


def test_a_seed_fixes_a_result_whatever_stands_beside_it(llm):
    seeded = SamplingParams(seed=5, n=2, max_tokens=20, top_p=0.9)
    (alone,) = tokens_of(llm.generate([PROMPT], seeded, use_tqdm=False))
    others = [SamplingParams(max_tokens=3 + 4 * index, presence_penalty=index % 2) for index in range(6)]
    among = llm.generate([*oracle.random_ids([30, 4, 70, 1, 16, 17]), PROMPT], [*others, seeded], use_tqdm=False)
    assert tokens_of(among)[-1] == alone
    assert alone[0] != alone[1]
    unseeded = [*tokens_of(generate(llm, [PROMPT] * 2)), *tokens_of(generate(llm, [PROMPT]))]
    assert len({str(tokens) for tokens in unseeded}) == 3


def test_min_tokens_holds_back_every_kind_of_ending(llm):
    def ending(favourite, **params):
        completion = generate(llm, [PROMPT], temperature=0, min_tokens=3, logit_bias={favourite: 100}, **params)[0]
        return len(completion.outputs[0].token_ids), completion.outputs[0].finish_reason

    assert ending(tiny.END_ID) == ending(65, stop_token_ids=[65]) == ending(65, stop=["A"]) == (4, "stop")


def test_no_id_past_the_tokenizer_is_drawn(tiny_model, device):
    with oracle.engine(tiny_model(vocab=321), device) as llm:
        outputs = generate(llm, [PROMPT], n=16, max_tokens=20, logit_bias={300: 50.0})
        assert torch.tensor(greedy(llm, [PROMPT], logit_bias={300: 50.0})).max() < tiny.VOCAB
    assert max(max(tokens) for tokens in tokens_of(outputs)[0]) < tiny.VOCAB


def test_the_prefix_cache_serves_whole_pages_of_exactly_equal_prefixes(tiny_model, reference, device):
    first, other = oracle.random_ids([70, 70], seed=4)
    prompts = [first, first, first[:64], first[:40] + other[40:], other[:16] + first[16:]]
    with oracle.engine(tiny_model(), device) as llm:
        outputs = [generate(llm, [prompt], temperature=0, max_tokens=12, ignore_eos=True)[0] for prompt in prompts]
        follow_up = first + outputs[0].outputs[0].token_ids + [1]
        outputs += generate(llm, [follow_up], temperature=0, max_tokens=12, ignore_eos=True)
    assert [output.num_cached_tokens for output in outputs] == [0, 64, 48, 32, 0, 80]
    for output in outputs:
        assert output.outputs[0].token_ids == oracle.torch_greedy(reference, output.prompt_token_ids, 12)


@pytest.mark.parametrize(("enabled", "cached"), [(True, 32), (False, 0)])
def test_prompts_of_one_step_share_their_pages(tiny_model, reference, device, enabled, cached):
    (prompt,) = oracle.random_ids([40])
    with oracle.engine(tiny_model(), device, enable_prefix_caching=enabled) as llm:
        outputs = generate(llm, [prompt] * 3, temperature=0, max_tokens=8, ignore_eos=True)
    assert [output.num_cached_tokens for output in outputs] == [0, cached, cached]
    assert tokens_of(outputs) == [[oracle.torch_greedy(reference, prompt)]] * 3


def test_nothing_stale_comes_from_the_cache_after_an_update_or_a_resume(tiny_model, device, tmp_path):
    (prompt,) = oracle.random_ids([40])
    seen = {}

    def next_logprobs(llm):
        return oracle.drawn_logprobs(generate(llm, [prompt], temperature=0, max_tokens=4, logprobs=0)[0].outputs[0])

    class Look(onefit.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen[state.global_step] = next_logprobs(trainer.llm)

        on_train_begin = on_step_end

    options = {"max_steps": 2, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 1, "max_model_len": 64}
    lora = LoraConfig(target_modules="all-linear")
    rows = oracle.random_rows([50])
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, lora=lora, callbacks=[Look()], **options) as trainer:
        trainer.train()
        trainer.train(tmp_path / "checkpoint-1")
    assert (seen[1] - seen[2]).abs().max() > 1e-2
    for step in (1, 2):
        with oracle.engine(oracle.our_model(tiny_model(), tmp_path / f"checkpoint-{step}"), device) as fresh:
            assert_close(seen[step], next_logprobs(fresh))


@pytest.mark.parametrize("family", ["mistral", "opt"])
@pytest.mark.parametrize("chunk", [1, 7, 16, 33])
def test_prefill_in_chunks_of_any_size(tiny_model, device, family, chunk):
    model = oracle.torch_model(tiny_model(family))
    with oracle.engine(tiny_model(family), device, max_num_batched_tokens=chunk, max_num_seqs=3) as llm:
        prompts = oracle.random_ids([50, 1, 34, 17])
        scored = generate(llm, prompts, max_tokens=1, prompt_logprobs=1)
        assert greedy(llm, [prompt[::-1] for prompt in prompts]) == [
            oracle.torch_greedy(model, p[::-1]) for p in prompts
        ]
    for prompt, output in zip(prompts, scored, strict=True):
        assert_close(oracle.prompt_logprobs(output), oracle.torch_logprobs(model, prompt))


def test_one_sequence_at_a_time_scores_its_prompt_many_rows_at_once(tiny_model, device):
    (prompt,) = oracle.random_ids([50])
    options = {"max_num_seqs": 1, "max_model_len": 512, "max_num_batched_tokens": 512}
    with oracle.engine(tiny_model(), device, **options) as llm:
        (output,) = generate(llm, [prompt], max_tokens=1, prompt_logprobs=1)
    assert_close(oracle.prompt_logprobs(output), oracle.torch_logprobs(oracle.torch_model(tiny_model()), prompt))

    (plan,) = onefit.LLM(MODELS / "qwen3-0.6b", target="h100", max_num_seqs=1).plan.devices.values()
    assert plan.parts["logits"] >= 64 * 151_936 * 2


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_preemption_changes_no_result(tiny_model, device, seed, caching):
    draw = random.Random(seed)
    (stem,) = oracle.random_ids([40], seed)
    prompts = [
        stem[: draw.randint(0, 40)] + tail for tail in oracle.random_ids([draw.randint(1, 30) for _ in range(14)])
    ]
    params = [
        SamplingParams(
            seed=index,
            n=draw.randint(1, 3),
            max_tokens=draw.choice([1, 30, None]),
            stop_token_ids=draw.sample(range(256), 3),
            presence_penalty=draw.choice([0, seed % 2]),
            prompt_logprobs=draw.choice([None, 0]),
        )
        for index in range(len(prompts))
    ]
    folder = tiny_model(layers=8)
    options = {"max_model_len": 128, "max_num_seqs": 8, "max_num_batched_tokens": 32, "max_logprobs": 0}
    with oracle.engine(folder, device, enable_prefix_caching=False, **options) as roomy:
        expected = roomy.generate(prompts, params, use_tqdm=False)
    (plan,) = roomy.plan.devices.values()
    budget = plan.total - plan.parts["kv_cache"] * 3 // 4
    with oracle.engine(folder, device, enable_prefix_caching=caching, memory_budget=budget, **options) as tight:
        assert tight.plan.settings["max_num_seqs"] == 8
        assert tight.plan.settings["full_length_sequences"] == 2
        outputs = tight.generate(prompts, params, use_tqdm=False)
    assert tokens_of(outputs) == tokens_of(expected)
    for output, other in zip(outputs, expected, strict=True):
        if other.prompt_logprobs:
            assert_close(oracle.prompt_logprobs(output), oracle.prompt_logprobs(other))


def test_a_listener_may_look_at_the_engine_but_not_use_it(llm):
    expected = greedy(llm, [PROMPT])
    chat = [{"role": "user", "content": "Hi"}]
    letters = SamplingParams(logit_bias={65: 100}, max_tokens=4)
    reports = []
    llm.chat(chat, letters, on_text=lambda text: reports.append(llm.memory()))
    assert reports
    for use in (llm.close, lambda: greedy(llm, [PROMPT])):
        with pytest.raises(OnefitError, match="its own token listener"):
            llm.chat(chat, letters, on_text=lambda text, use=use: use())
    assert greedy(llm, [PROMPT]) == expected


def test_a_page_that_a_decoding_row_fills_is_shared_only_from_the_next_step_on(tiny_model, reference, device):
    (prompt,) = oracle.random_ids([33])
    # The first step leaves the first prompt one token short of two pages. The second has room for the other prompt.
    with oracle.engine(tiny_model(), device, max_num_batched_tokens=31) as llm:
        outputs = generate(llm, [prompt[:32], prompt], temperature=0, max_tokens=8, ignore_eos=True)
        outputs += generate(llm, [prompt], temperature=0, max_tokens=8, ignore_eos=True)
    assert [output.num_cached_tokens for output in outputs] == [0, 16, 32]
    assert tokens_of(outputs) == [[oracle.torch_greedy(reference, output.prompt_token_ids)] for output in outputs]
