"""SFT, GRPO and generation on real text with a real tokenizer, in the device's own precision."""

import re
from pydoc_data.topics import topics

import oracle
import pytest
import torch
import transformers
from conftest import REAL_MODEL

import onefit

STEPS, BATCH, RATE = 40, 8, 1e-3


def torch_curve(folder, rows, device):
    """The losses of a plain fp32 PyTorch loop."""
    model = oracle.torch_model(folder).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)
    for ids in torch.tensor(rows, device=device).split(BATCH):
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def times_the(completions, **columns):
    return [len(re.findall(r"\bthe\b", text)) for text in completions]


@pytest.mark.long
def test_sft_follows_pytorch_then_grpo_raises_a_reward_and_the_model_shows_it(tmp_path, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=2, **sizes)
    torch.manual_seed(0)
    for part in (transformers.LlamaForCausalLM(config).bfloat16().float(), tokenizer):
        part.save_pretrained(tmp_path / "start")
    ids = tokenizer.encode(" ".join(" ".join(topics.values()).split()))  # Python's own manual
    rows = [ids[64 * row : 64 * (row + 1)] for row in range(STEPS * BATCH)]

    model = onefit.AutoModelForCausalLM.from_pretrained(tmp_path / "start")
    options = {"dtype": "auto", "learning_rate": RATE, "lr_scheduler_type": "constant"}
    data = [{"input_ids": row} for row in rows]
    sft = oracle.sft_trainer(model, data, tmp_path, device, num_train_epochs=1, **oracle.IN_ORDER, **options)
    sft.train()
    ours, theirs = oracle.logged(sft, "loss"), list(torch_curve(tmp_path / "start", rows, device))
    print("loss", ours[0], ours[-1], "largest gap", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert ours[-1] < ours[0] - 3
    assert ours == pytest.approx(theirs, rel=0.01)

    prompts = [tokenizer.decode(row[:8]) for row in rows]
    options |= {"max_steps": 15, "per_device_train_batch_size": 32, "num_generations": 8, "max_completion_length": 16}
    with oracle.grpo_trainer(model, times_the, prompts[:200], tmp_path, device, **options) as grpo:

        def held_out_reward():
            outputs = oracle.generate(grpo.llm, prompts[200:], max_tokens=16)
            return sum(times_the([output.outputs[0].text for output in outputs])) / len(outputs)

        before = held_out_reward()
        grpo.train()
        after = held_out_reward()
    print("held-out reward", before, after)
    assert before > 0.1, "a random model all but never says the word, so GRPO has what SFT trained"
    assert after > before + 2
