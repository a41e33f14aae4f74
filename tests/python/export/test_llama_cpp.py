"""llama.cpp runs the exported files, and agrees with the engine."""

import shutil
import subprocess

import oracle
import pytest
import tiny
import vision
import vocabularies
from llama_cpp_server import serving

import onefit
from onefit.cli import export
from onefit.cli.inputs import ModelFlags

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (shutil.which("llama-server") and shutil.which("llama-quantize")), reason="needs llama.cpp on PATH"
    ),
]

LINEAR = {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}}
YARN = {
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
}
_BANDS = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 = {"rope_parameters": YARN["rope_parameters"] | _BANDS}
MISTRAL = {"sliding_window": None}
SMOLLM3 = {"layers": 4, "no_rope_layer_interval": 4}
QWEN3_5 = {"layers": 4, "full_attention_interval": 4, "linear_num_value_heads": 6, "linear_value_head_dim": 16}
GEMMA3 = {"layers": 6, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32}
MINISTRAL3 = YARN["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_OLMO3_ROPE = {
    "full_attention": YARN["rope_parameters"] | {"attention_factor": 1.2079441541679836},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
OLMO3 = {"layers": 4, "layer_types": None, "rope_parameters": _OLMO3_ROPE}
SCALED = {"llama": {}, "mistral": MISTRAL, "qwen2": {}, "qwen3": {}, "qwen3_5": QWEN3_5, "smollm3": SMOLLM3}


def longrope(original):
    factors = {"short_factor": [1, 1.1, 1.2, 1.5, 2, 2.5], "long_factor": [1, 2, 3, 5, 8, 13]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75} | factors
    return {"rope_parameters": rope, "original_max_position_embeddings": original, "sliding_window": None}


MODELS = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama3", {}),
    "mistral": ("mistral", {"sliding_window": 256}),
    "mistral-llama3": ("mistral", MISTRAL | LLAMA3),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_5": ("qwen3_5", QWEN3_5),
    "qwen3_5-tied": ("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True, "linear_num_value_heads": 2, "head_dim": 256}),
    "smollm3": ("smollm3", SMOLLM3),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32}),
    "gemma2-27b": ("gemma2", {"query_pre_attn_scalar": 16, "layers": 46}),
    "gemma3": ("gemma3", GEMMA3),
    "gemma3-unscaled": ("gemma3", GEMMA3 | {"rope_parameters": None}),
    "gemma3-27b": ("gemma3", GEMMA3 | {"query_pre_attn_scalar": 16, "layers": 62}),
    "gemma3-untied": ("gemma3", GEMMA3 | {"tie_word_embeddings": False, "final_logit_softcapping": 5.0}),
    "gemma4": ("gemma4", {}),
    "gemma4-large": ("gemma4_large", {"layers": 4}),
    "gemma4-unified": ("gemma4_large", {"model_type": "gemma4_unified_text", "tie_word_embeddings": False}),
    "granite": ("granite", {}),
    "granite4": ("granite4", {}),
    "ministral3": ("ministral3", {}),
    "ministral3-published": ("ministral3", {"rope_parameters": MINISTRAL3}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", OLMO3),
    "phi3": ("phi3", {"sliding_window": 256}),
    "phi3-long": ("phi3", longrope(64)),
    "phi3-short": ("phi3", longrope(256)),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    "gpt2-untied": ("gpt2", {"scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": False}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5_moe": ("qwen3_5_moe", QWEN3_5),
    "granitemoe": ("granitemoe", {}),
    "gpt_oss": ("gpt_oss", YARN),
    "gemma4_moe": ("gemma4_moe", {"layers": 4}),
    "lfm2": ("lfm2", {}),
    "lfm2-tied": ("lfm2", {"tie_word_embeddings": True, "layers": 3}),
    **{
        f"{family}-{rope['rope_parameters']['rope_type']}": (family, options | rope)
        for family, options in SCALED.items()
        for rope in (LINEAR, DYNAMIC, YARN)
    },
}


def exported(model, path, quantization="f32"):
    export.run(
        ModelFlags(model_name_or_path=str(model)), export.ExportFlags(output=str(path), quantization=quantization)
    )
    return path


def largest_gap(post, llm, vocab=tiny.VOCAB):
    """In the log-probabilities of the whole vocabulary, after prompts of several lengths."""
    gaps = []
    for ids in oracle.random_ids([1, 9, 100]):
        (ours,) = oracle.generate(llm, [ids], temperature=0, max_tokens=1, logprobs=vocab)
        # Its server fails on a reply that is part of a character, so it is made to say "a".
        reply = post("completion", prompt=ids, n_predict=1, n_probs=vocab, logit_bias=[[ord("a"), 100]])
        theirs = reply["completion_probabilities"][0]["top_logprobs"]
        assert len(theirs) == vocab
        gaps += [abs(each["logprob"] - ours.outputs[0].logprobs[0][each["id"]].logprob) for each in theirs]
    return max(gaps)


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_has_our_log_probabilities(name, tiny_model, make_llm, tmp_path):
    family, options = MODELS[name]
    adapter = oracle.make_adapter(tiny_model(family, **options), tmp_path / "adapter")
    with serving(exported(adapter, tmp_path / "model.gguf")) as post:
        gap = largest_gap(post, make_llm(adapter, max_logprobs=tiny.VOCAB))
    assert gap < (0.02 if name.startswith(("gemma", "gpt2")) else 1e-3)  # Its GELU is a table of fp16 values.


# With the text model, among `MODELS`.
WRAPPERS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4-unified",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5",
}


@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_multimodal_model_gives_its_text_model(model_type, tiny_model, make_llm, tmp_path):
    family, options = MODELS[WRAPPERS[model_type]]
    folder = tiny.make_wrapper(tmp_path / "model", tiny_model(family, **options), model_type)
    with serving(exported(folder, tmp_path / "model.gguf")) as post:
        assert largest_gap(post, make_llm(folder, max_logprobs=tiny.VOCAB)) < 0.02


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_qwen3_vl_and_smolvlm_give_their_text_model(family, make_llm, tmp_path, caplog):
    folder = vision.make_model(tmp_path / "model", family)
    with serving(exported(folder, tmp_path / "model.gguf")) as post:
        assert largest_gap(post, make_llm(folder, max_logprobs=vision.VOCAB), vision.VOCAB) < 1e-3
    assert "the text model alone" in caplog.text


@pytest.mark.parametrize("name", vocabularies.BYTE_LEVEL | vocabularies.SENTENCEPIECE)
def test_a_tokenizer_gives_our_ids(name, tmp_path):
    made = (vocabularies.BYTE_LEVEL | vocabularies.SENTENCEPIECE)[name]()
    folder = vocabularies.make_model(tmp_path / "model", made)
    tokenizer = onefit.AutoTokenizer.from_pretrained(folder)
    texts = vocabularies.texts(300, seed=1, extra=["zebra", "<think>", tiny.END, "ǅ"])
    if name == "tekken":  # llama.cpp knows upper and lower case only in ASCII.
        texts = [text.encode("ascii", "ignore").decode() for text in texts]
    with serving(exported(folder, tmp_path / "model.gguf")) as post:
        for text in texts:
            text = f" {text}" if name in ("first", "phi3") else text
            assert post("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text), repr(text)
        for text in texts[:30]:
            chat = [{"role": "user", "content": text}]
            prompt = post("apply-template", messages=chat)["prompt"]
            ours = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert post("tokenize", content=prompt, add_special=True)["tokens"] == ours, repr(text)


def test_a_fine_tune_of_a_real_model_says_the_same(real_model, make_sft, tmp_path):
    question = [{"role": "user", "content": "Who keeps the lighthouse?"}]
    answer = "Marit Osk keeps it, since 1987."
    rows = [{"prompt": question, "completion": [{"role": "assistant", "content": answer}]}]
    lora = onefit.LoraConfig(target_modules="all-linear", lora_alpha=32)
    trainer = make_sft(rows, real_model, peft_config=lora, max_steps=12, learning_rate=1e-3, max_model_len=128)
    trainer.train()
    for quantization in ("f32", "bf16", "f16", "q8_0", "q4_0"):
        trainer.export(tmp_path / f"{quantization}.gguf", "gguf", quantization)
    subprocess.run(["llama-quantize", tmp_path / "bf16.gguf", tmp_path / "q4_k_m.gguf", "Q4_K_M", "1"], check=True)

    others = ["What is the capital of France?", "Count from 1 to 5.", "Write a line about the sea."]
    chats = [question, *([{"role": "user", "content": text}] for text in others)]
    outputs = trainer.llm.chat(chats, onefit.SamplingParams(temperature=0, max_tokens=24))
    assert outputs[0].outputs[0].text == answer

    def reply(post, chat):
        return post("v1/chat/completions", messages=chat, temperature=0, max_tokens=24)["choices"][0]

    with serving(tmp_path / "f32.gguf") as post:  # Free text has near-ties, which bf16's rounding may turn.
        for text in vocabularies.texts(300, seed=1, extra=[tiny.END]):
            assert post("tokenize", content=text, add_special=True)["tokens"] == trainer.processing_class.encode(text)
        for chat, ours in zip(chats, outputs, strict=True):
            prompt = post("apply-template", messages=chat)["prompt"]
            assert post("tokenize", content=prompt, add_special=True)["tokens"] == list(ours.prompt_token_ids)
            theirs = reply(post, chat)
            assert theirs["message"]["content"] == ours.outputs[0].text
            assert theirs["finish_reason"] == ours.outputs[0].finish_reason
    for quantization in ("bf16", "f16", "q8_0", "q4_0", "q4_k_m"):
        with serving(tmp_path / f"{quantization}.gguf") as post:
            assert reply(post, question)["message"]["content"] == answer, quantization
