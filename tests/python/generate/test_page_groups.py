"""Sliding layers give back their pages, and recurrent state is cached between the turns of a chat."""

import json
import random
from importlib.resources import files
from itertools import pairwise

import oracle
import pytest
from cache_checks import llm_with_share_of_cache
from oracle import assert_decoded_as_by, generate
from paths import MODELS

from onefit import SamplingParams
from onefit.cli import main

GIB = 2**30
SCORED = {"ignore_eos": True, "logprobs": 0}
SLIDING = {
    "mistral": {"sliding_window": 24},
    "gemma3": {"sliding_window": 20, "layers": 4, "sliding_window_pattern": 4},
    "gemma4": {"sliding_window": 20},
    "gemma4_large": {"sliding_window": 33, "layers": 3},
}


@pytest.fixture(autouse=True)
def _stale_pages_are_nan(monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")


@pytest.mark.parametrize("family", SLIDING)
@pytest.mark.parametrize(("chunk", "share"), [(7, 1), (40, 0.4), (64, 0)])
def test_past_the_window_with_chunks_forks_preemption_and_eviction(tiny_model, make_llm, family, chunk, share):
    folder = tiny_model(family, **SLIDING[family])
    choose = random.Random(chunk)
    (stem,) = oracle.random_ids([120], chunk)
    tails = oracle.random_ids([choose.randint(1, 40) for _ in range(8)], chunk)
    prompts = [stem[: choose.choice([0, 33, 80, 120])] + tail for tail in tails]
    options = {"max_model_len": 224, "max_num_seqs": 6, "max_num_batched_tokens": chunk, "max_logprobs": 0}
    llm = llm_with_share_of_cache(make_llm, folder, share, **options)
    assert_decoded_as_by(oracle.torch_model(folder), generate(llm, prompts, n=2, max_tokens=50, **SCORED))
    assert oracle.used(llm)["peak"] <= oracle.planned(llm).arena


@pytest.mark.parametrize("family", SLIDING)
def test_the_prefix_cache_hits_past_the_window(tiny_model, make_llm, family):
    folder = tiny_model(family, **SLIDING[family])
    (prompt,) = oracle.random_ids([150])
    llm = make_llm(folder, max_num_batched_tokens=64)
    outputs = [generate(llm, [prompt], max_tokens=70, **SCORED)[0] for _ in range(2)]
    outputs += generate(llm, [prompt + outputs[1].outputs[0].token_ids], max_tokens=9, **SCORED)
    assert [output.num_cached_tokens for output in outputs] == [0, 144, 208]
    assert_decoded_as_by(oracle.torch_model(folder), outputs)


@pytest.mark.parametrize("thinks", [True, False])
def test_a_further_turn_under_qwen_3_5s_template_starts_at_the_last_reply(tiny_model, make_llm, thinks):
    folder = tiny_model("qwen3_5", max_position_embeddings=4400)
    llm = make_llm(folder, max_model_len=4400)
    template = (files("trl") / "chat_templates" / "qwen3_5_think.jinja").read_text()
    options = {"chat_template": template, "chat_template_kwargs": {"enable_thinking": thinks}, "use_tqdm": False}
    messages, outputs = [{"role": "user", "content": "".join(random.Random(0).choices("abc", k=4000))}], []
    for turn in range(3):
        outputs += llm.chat(messages, SamplingParams(max_tokens=20, **SCORED), **options)
        messages += [
            {"role": "assistant", "reasoning_content": "Hm.", "content": "An answer."},
            {"role": "user", "content": "Why" + "?" * turn},
        ]
    for before, after in pairwise(outputs):
        assert not after.prompt.startswith(before.prompt)
        history = llm.get_tokenizer().encode(before.prompt.rpartition("<|im_start|>")[0])
        assert after.num_cached_tokens >= len(history) - 16
    assert_decoded_as_by(oracle.torch_model(folder), outputs[-1:])


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_5", {}),
        (
            "gemma4_large",
            {"sliding_window": 64, "layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]},
        ),
    ],
)
@pytest.mark.parametrize("reply", [10, 100])
def test_chats_that_run_side_by_side_keep_their_states_and_windows(tiny_model, make_llm, family, fields, reply):
    folder = tiny_model(family, **fields)
    llm = make_llm(folder, max_num_batched_tokens=64, max_model_len=512, max_num_seqs=16)
    chats = oracle.random_ids([300] * 4)
    for length, cached in ((200, 0), (250, 192), (300, 240)):
        outputs = generate(llm, [chat[:length] for chat in chats], max_tokens=reply, **SCORED)
        assert [output.num_cached_tokens for output in outputs] == [cached] * 4
    assert_decoded_as_by(oracle.torch_model(folder), outputs)


def plan(capsys, model, line):
    assert main(["plan", "generate", "--model", str(MODELS / model), "--target", "h100", "--json", *line.split()]) == 0
    found = json.loads(capsys.readouterr().out)
    (device,) = found["devices"].values()
    return found["settings"], device["parts"]["kv_cache"]


@pytest.mark.parametrize(
    ("model", "length", "chunk", "least", "most"),
    [("gemma-3-27b", 131072, 2048, 10, 12), ("gemma-4-31b", 32768, 512, 3.2, 4), ("gemma-4-e4b", 32768, 512, 0.5, 0.6)],
)
def test_gemma_plans_for_its_windows(capsys, model, length, chunk, least, most):
    line = f"--max_model_len {length} --max_num_seqs 1 --max_num_batched_tokens {chunk}"
    settings, kv_cache = plan(capsys, model, line)
    assert (settings["full_length_sequences"], settings["max_num_batched_tokens"]) == (1, chunk)
    assert least * GIB < kv_cache < most * GIB
    assert length <= settings["kv_cache_tokens"] < 1.15 * length
