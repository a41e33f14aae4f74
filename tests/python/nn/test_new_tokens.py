"""Resized embeddings, trainable tokens and LoRA on the embedding, against transformers and PEFT."""

import json
import os

import oracle
import peft
import pytest
import tiny
import torch
import transformers
import trl
from oracle import KEEP_GRADIENT, LAST_GRADIENT, assert_close, assert_same_gradients, logged

import onefit
from onefit import LoraConfig, OnefitError

SIZE = 330
TOKENS = [300, 301, 302, 5, 329, 259]
ROWS = [
    {"input_ids": ids, "labels": ids} for ids in ([1, 300, 5, 302, 17, 329, 259, 40], [301, 5, 5, 256, 320, 300, 9])
]
IDS = ROWS[0]["input_ids"]

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Model has `tie_word")


def resized(folder, size=SIZE, **options):
    handle = onefit.AutoModelForCausalLM.from_pretrained(folder, **options)
    handle.resize_token_embeddings(size)
    return handle


def torch_resized(folder, size=SIZE, adapter=None):
    model = oracle.torch_model(folder)
    stored = model.config.vocab_size
    model.resize_token_embeddings(size)
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        assert_close(table[stored:], table[:stored].mean(0).expand_as(table[stored:]))
        table[stored:] = table[:stored].mean(0)  # Without the noise, which a norm would magnify.
    return (model if adapter is None else peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)).eval()


@pytest.mark.parametrize(("family", "stored"), [("llama", 259), ("llama3", 259), ("llama", 400)])
def test_a_resized_model_trains_and_is_saved_as_in_transformers(tiny_model, device, tmp_path, family, stored):
    folder = tiny_model(family, vocab=stored)
    theirs = torch_resized(folder)
    oracle.torch_loss(theirs, ROWS).backward()
    with oracle.sft_trainer(resized(folder), ROWS, tmp_path, device, learning_rate=0.0, **KEEP_GRADIENT) as trainer:
        trainer.train()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(theirs))
    assert_close(oracle.torch_model(tmp_path / "checkpoint-1").state_dict(), theirs.state_dict())


def test_shards_and_sixteen_bits_get_the_same_new_rows(tiny_model, devices, tmp_path):
    folder = tiny_model(dtype=torch.bfloat16)
    options = KEEP_GRADIENT | {"learning_rate": 0.0, "tensor_parallel_size": 2, "dtype": "auto"}
    with oracle.sft_trainer(resized(folder), ROWS, tmp_path, devices(2), **options) as trainer:
        trainer.train()
    assert_close(oracle.torch_model(tmp_path / "checkpoint-1").state_dict(), torch_resized(folder).state_dict(), 2e-4)


ADAPTERS = {
    "tokens": ("llama", {"trainable_token_indices": TOKENS}),
    "tied tokens": ("gemma2", {"trainable_token_indices": TOKENS}),
    "tokens of both": ("llama", {"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": [302, 9]}}),
    "tokens and head": ("llama", {"trainable_token_indices": TOKENS, "modules_to_save": ["lm_head"]}),
    "lora": ("llama", {"target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
    "tied lora": ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "whole": ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_goes_from_peft_and_back(tiny_model, device, tmp_path, make_llm, name):
    family, options = ADAPTERS[name]
    folder = tiny_model(family)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | options)
    theirs = peft.get_peft_model(torch_resized(folder), config).eval()
    with torch.no_grad():
        for weight in theirs.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path / "peft")
    oracle.torch_loss(theirs, ROWS).backward()

    model = onefit.PeftModel.from_pretrained(resized(folder), tmp_path / "peft", is_trainable=True)
    with oracle.sft_trainer(model, ROWS, tmp_path, device, learning_rate=0.01, **KEEP_GRADIENT) as trainer:
        trainer.train()
        trained = oracle.our_logprobs(trainer.llm, IDS)
        trainer.save_merged(tmp_path / "merged")
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(theirs))
    assert (trained - oracle.torch_logprobs(theirs, IDS)).abs().max() > 0.01
    saved = tmp_path / "checkpoint-1"
    assert_close(oracle.torch_logprobs(torch_resized(folder, adapter=saved), IDS), trained)
    assert_close(oracle.torch_logprobs(oracle.torch_model(tmp_path / "merged"), IDS), trained)
    assert_close(oracle.our_logprobs(make_llm(saved), IDS), trained)


@pytest.mark.parametrize("name", ["tied tokens", "lora"])
def test_sixteen_bits_train_and_decode_as_fp32_does(tiny_model, device, has_bf16, tmp_path, name):
    family, lora = ADAPTERS[name]

    def run(dtype):
        model = resized(tiny_model(family, dtype=torch.bfloat16), tiny.VOCAB + 2)
        config = LoraConfig(**lora | ({"trainable_token_indices": [5, 259, 260]} if "tokens" in name else {}))
        rows = [{"input_ids": [1, 5, 17, 40, 5, 260]}, {"input_ids": [5, 9, 17, 259]}]
        options = LAST_GRADIENT | {"dtype": dtype, "learning_rate": 0.02}
        with oracle.sft_trainer(model, rows, tmp_path / dtype, device, lora=config, **options) as trainer:
            trainer.train()
            (output,) = oracle.generate(trainer.llm, [[1, 5]], max_tokens=6, allowed_token_ids=[17], logprobs=0)
        return oracle.our_gradients(tmp_path / dtype, 2), oracle.drawn_logprobs(output.outputs[0])

    (exact, exact_logprobs), (rounded, logprobs) = run("float32"), run("bfloat16" if has_bf16 else "float16")
    for tensor, gradient in exact.items():
        assert (rounded[tensor] - gradient).norm() < 0.1 * gradient.norm(), tensor
    assert_close(logprobs, exact_logprobs, 0.1)


@pytest.mark.parametrize("name", ["tied tokens", "lora"])
def test_a_new_adapter_starts_as_its_reference_and_resumes_exactly(tiny_model, device, devices, tmp_path, name):
    family, lora = ADAPTERS[name]
    pairs = [{"prompt": IDS[:2], "chosen": IDS[2:], "rejected": ROWS[1]["input_ids"]}] * 2

    def run(folder, checkpoint=None, **changes):
        options = oracle.QUIET | LAST_GRADIENT | {"max_steps": 4, "save_steps": 2, "learning_rate": 0.02}
        options |= {"output_dir": tmp_path / folder, "device": device, "dtype": "float32"} | changes
        model = resized(tiny_model(family), load_in_4bit=True)
        with onefit.DPOTrainer(model, train_dataset=pairs, peft_config=LoraConfig(**lora), **options) as trainer:
            before = trainer.evaluate(pairs)
            trainer.train(checkpoint)
            after = trainer.evaluate(pairs)
        assert before["eval_rewards/chosen"] == pytest.approx(0, abs=1e-5)
        gain = 0.1 * (after["eval_logps/chosen"] - before["eval_logps/chosen"])
        assert after["eval_rewards/chosen"] == pytest.approx(gain, abs=1e-4) and gain > 0.01
        return oracle.saved_weights(tmp_path / folder / "checkpoint-4")

    weights = run("whole")
    assert_close(run("resumed", tmp_path / "whole" / "checkpoint-2"), weights, 0 if device == "cpu" else 1e-4)
    assert_close(run("two", device=devices(2), per_device_train_batch_size=1), weights)
    if name == "lora":
        assert weights["base_model.model.model.embed_tokens.lora_embedding_B"].std() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("family", ["llama", "llama3"])
def test_a_template_comes_from_another_model_with_its_tokens(tiny_model, device, tmp_path, family):
    source = tiny.make_tokenizer()
    source.add_special_tokens({"eos_token": "<|over|>", "additional_special_tokens": ["<|turn|>"]})
    source.chat_template = tiny.CHAT_TEMPLATE.replace(tiny.START, "<|turn|>").replace(tiny.END, "<|over|>")
    source.save_pretrained(tmp_path / "source")
    chats = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}]
    options = {"chat_template_path": tmp_path / "source", "max_steps": 3, "learning_rate": 0.01}
    with oracle.sft_trainer(tiny_model(family), chats, tmp_path, device, lora=LoraConfig(), **options) as trainer:
        trainer.train()
        trainer.save_model(tmp_path / "adapter")
        ids = trainer.processing_class.apply_chat_template(chats[0]["messages"])["input_ids"]
        ours = oracle.our_logprobs(trainer.llm, ids)
    assert logged(trainer, "loss")[2] < logged(trainer, "loss")[0]
    _, tokenizer, added = trl.clone_chat_template(
        oracle.torch_model(tiny_model(family)), tiny.make_tokenizer(), tmp_path / "source"
    )
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert (saved.get_vocab(), saved.eos_token) == (tokenizer.get_vocab(), "<|over|>")
    trained = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["trainable_token_indices"]
    assert trained == (added if family == "llama3" else {"model.embed_tokens": added, "lm_head": added})
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(oracle.torch_logprobs(theirs, ids), ours, 1e-3)


def test_a_handle_is_saved_with_its_cloned_template_and_stops_at_its_end(tiny_model, tmp_path):
    source = tiny.make_tokenizer()
    source.add_special_tokens({"eos_token": "<|over|>"})
    source.chat_template = tiny.CHAT_TEMPLATE.replace(tiny.END, "<|over|>")
    source.save_pretrained(tmp_path / "source")
    model = onefit.AutoModelForCausalLM.from_pretrained(tiny_model())
    _, tokenizer, _ = onefit.clone_chat_template(model, tiny.make_tokenizer(), tmp_path / "source")
    model.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.get_vocab(), saved.chat_template) == (tokenizer.get_vocab(), source.chat_template)
    assert tokenizer.eos_token_id in transformers.GenerationConfig.from_pretrained(tmp_path / "saved").eos_token_id


@pytest.mark.parametrize("state", ["resized", "too small", "trained"])
def test_a_tokenizer_that_the_script_has_saved_outlasts_the_models_saves(tiny_model, make_sft, tmp_path, state):
    tokenizer, folder = tiny.make_tokenizer(), tmp_path / "saved"
    tokenizer.add_tokens(["<plan>"])
    tokenizer.chat_template = "{{ messages }}<plan>"
    model = resized(tiny_model(), tiny.VOCAB + (state != "too small"))
    if state == "trained":
        make_sft([{"input_ids": [1, 2]}], model).train()
    tokenizer.save_pretrained(folder)
    for _ in range(2):
        model.save_pretrained(folder)
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert (saved.get_vocab(), saved.chat_template) == (tokenizer.get_vocab(), tokenizer.chat_template)


def test_the_tokenizer_of_an_earlier_save_or_of_another_model_is_replaced(tiny_model, make_sft, tmp_path):
    changed = tiny.make_tokenizer()
    changed.chat_template = "{{ messages }}"
    make_sft([{"input_ids": [1, 2]}], processing_class=changed).model.save_pretrained(tmp_path / "earlier")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "earlier").chat_template == "{{ messages }}"
    changed.save_pretrained(tmp_path / "yesterday")
    os.utime(tmp_path / "yesterday" / "tokenizer_config.json", (0, 0))
    tiny.make_tokenizer([("a", "b")]).save_pretrained(tmp_path / "other")
    for name in ("earlier", "yesterday", "other"):
        onefit.AutoModelForCausalLM.from_pretrained(tiny_model()).save_pretrained(tmp_path / name)
        saved = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        assert (len(saved), saved.chat_template) == (tiny.VOCAB, tiny.CHAT_TEMPLATE)


def test_what_cannot_be_done_is_refused(tiny_model, device, devices, tmp_path, make_llm):
    def make(model, place=device, lora=None, **options):
        return oracle.sft_trainer(model, [{"input_ids": [1, 2]}], tmp_path / "out", place, lora=lora, **options)

    for family, options, message in (
        ("llama", {"trainable_token_indices": [259]}, "call resize_token_embeddings first"),
        ("llama", {"trainable_token_indices": [1, 1]}, "none twice"),
        ("llama", {"trainable_token_indices": {"q_proj": [1]}}, "only the rows of"),
        ("llama", {"trainable_token_indices": [1], "modules_to_save": ["embed_tokens"]}, "Name it in only one"),
        ("llama3", {"trainable_token_indices": {"lm_head": [1]}}, "must be the same for both"),
        ("llama3", {"trainable_token_indices": [1], "modules_to_save": ["lm_head"]}, "Leave lm_head out"),
        ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}, "without DoRA"),
    ):
        with pytest.raises(OnefitError, match=message):
            make(tiny_model(family), lora=LoraConfig(**options))
    with pytest.raises(OnefitError, match="do not go with tensor_parallel_size"):
        make(tiny_model(), devices(2), LoraConfig(trainable_token_indices=[1]), tensor_parallel_size=2)
    with pytest.raises(OnefitError, match="per-layer embeddings cannot be resized"):
        make(resized(tiny_model("gemma4")))
    with make(tiny_model()) as trainer, pytest.raises(OnefitError, match="Resize it before"):
        trainer.model.resize_token_embeddings(SIZE)

    adapter = oracle.make_adapter(tiny_model(), tmp_path / "adapter", trainable_token_indices=[1])
    with pytest.raises(OnefitError, match="which a request cannot bring"):
        make_llm(enable_lora=True).generate("a", lora_request=onefit.LoRARequest("a", 1, adapter))
    base = torch_resized(tiny_model())
    base.get_input_embeddings().weight.data[-1] += 0.1
    peft.get_peft_model(base, peft.LoraConfig()).save_pretrained(adapter)
    with pytest.raises(OnefitError, match="Call resize_token_embeddings on the base"):
        make_llm(adapter)
    with pytest.raises(OnefitError, match="differs from the embedding"):
        make_llm(onefit.PeftModel.from_pretrained(resized(tiny_model()), adapter))
