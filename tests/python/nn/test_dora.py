"""DoRA against PEFT."""

import oracle
import peft
import pytest
import torch
from oracle import IN_ORDER, KEEP_GRADIENT, assert_close, assert_same_gradients, logged
from packing import quantised, with_weights

import onefit

ROWS = oracle.random_rows([200, 9, 33], unlabelled=4)
PROMPTS = oracle.random_ids([40, 3])


def make_dora(model, tmp_path, **options):
    """Its magnitudes are the norms from before B was drawn, so no gain is one."""
    return oracle.make_adapter(model, tmp_path / "adapter", use_dora=True, **options)


def decoded(llm):
    """The whole texts, and the log-probabilities of their new tokens."""
    outputs = oracle.generate(llm, PROMPTS, seed=0, max_tokens=12, ignore_eos=True, logprobs=0)
    texts = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
    return texts, torch.cat([oracle.drawn_logprobs(output.outputs[0]) for output in outputs])


def scores_and_gradients(reference, texts):
    oracle.torch_loss(reference, ROWS).backward()
    scores = torch.cat([oracle.torch_logprobs(reference, text)[-12:] for text in texts])
    return scores.detach(), oracle.torch_gradients(reference)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "qwen2", "opt350", "gemma3", "phi3", "gpt2")),
        ("llama3", {"target_modules": ["k_proj", "up_proj", "lm_head"], "use_rslora": True}),
    ],
)
@pytest.mark.parametrize("tight", [False, True], ids=["roomy", "tight"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_decoding_and_gradients(tiny_model, device, tmp_path, monkeypatch, family, options, tight):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    folder = tiny_model(family)
    adapter = make_dora(folder, tmp_path, **options)

    def make_trainer(budget):
        model = oracle.our_model(folder, adapter)
        return oracle.sft_trainer(model, ROWS, tmp_path, device, memory_budget=budget, **KEEP_GRADIENT)

    with make_trainer(oracle.planned(make_trainer(None)).minimum if tight else None) as trainer:
        texts, ours = decoded(trainer.llm)
        trainer.train()
        oracle.assert_exact(trainer)
    scores, gradients = scores_and_gradients(oracle.torch_model(folder, adapter), texts)
    assert_close(ours, scores)
    assert_same_gradients(oracle.our_gradients(tmp_path), gradients)


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "nf4"])
def test_bfloat16_errs_at_most_twice_as_much_as_peft(tiny_model, device, tmp_path, packed):
    folder = plain = tiny_model("qwen2", hidden_size=128, intermediate_size=256, dtype=torch.bfloat16)
    adapter = make_dora(folder, tmp_path)
    if packed:
        stored, unpacked = quantised(folder)
        folder = with_weights(plain, tmp_path / "packed", stored)
        plain = with_weights(plain, tmp_path / "plain", unpacked)
    model = oracle.our_model(folder, adapter)
    with oracle.sft_trainer(model, ROWS, tmp_path, device, dtype="bfloat16", **KEEP_GRADIENT) as trainer:
        texts, ours = decoded(trainer.llm)
        trainer.train()
    exact_scores, exact_gradients = scores_and_gradients(oracle.torch_model(plain, adapter), texts)

    def errors(scores, gradients):
        differences = [(gradients[name] - exact).flatten() for name, exact in exact_gradients.items()]
        return torch.stack([(scores - exact_scores).norm(), torch.cat(differences).norm()])

    theirs = errors(*scores_and_gradients(oracle.torch_model(plain, adapter, torch.bfloat16), texts))
    assert (errors(ours, oracle.our_gradients(tmp_path)) <= 2 * theirs).all()


def test_training_follows_trl_and_the_result_loads_in_peft_and_transformers(tiny_model, device, tmp_path):
    folder = tiny_model("qwen2")
    adapter = make_dora(folder, tmp_path)
    options = IN_ORDER | {"max_steps": 8, "per_device_train_batch_size": 3, "learning_rate": 2e-3, "weight_decay": 0.5}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, tmp_path, device, **options) as ours:
        ours.train()
        ours.save_model(tmp_path / "trained")
        ours.save_merged(tmp_path / "merged")
        scores = oracle.our_logprobs(ours.llm, PROMPTS[0])
    theirs = oracle.trained_by_trl(oracle.torch_model(folder, adapter), ROWS, tmp_path, **options)
    for name in ("loss", "grad_norm"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3)
    for saved in (oracle.torch_model(folder, tmp_path / "trained"), oracle.torch_model(tmp_path / "merged")):
        assert_close(scores, oracle.torch_logprobs(saved, PROMPTS[0]))


def test_a_new_adapter_has_pefts_magnitudes(tiny_model, tmp_path):
    options = {"target_modules": "all-linear", "use_dora": True}
    onefit.get_peft_model(tiny_model(), onefit.LoraConfig(**options)).save_pretrained(tmp_path)
    theirs = peft.get_peft_model(oracle.torch_model(tiny_model()), peft.LoraConfig(**options))

    def all_but_a(weights):
        return {name: value for name, value in weights.items() if "lora_A" not in name}

    assert_close(all_but_a(oracle.saved_weights(tmp_path)), all_but_a(peft.get_peft_model_state_dict(theirs)))


@pytest.mark.parametrize("is_new", [True, False], ids=["new", "saved"])
def test_the_reference_and_a_generating_device_have_the_gains(tiny_model, device, tmp_path, is_new):
    model = oracle.our_model(tiny_model(), None if is_new else make_dora(tiny_model(), tmp_path))
    options = {"max_steps": 3, "learning_rate": 1e-2, "beta": 0.1, "generation_device": "cpu:1"}
    options["lora"] = onefit.LoraConfig(use_dora=True) if is_new else None
    with oracle.grpo_trainer(model, oracle.id_sum, PROMPTS, tmp_path, device, **options) as trainer:
        trainer.train()
    first, *later = logged(trainer, "kl")
    assert first < 1e-7 < min(later)
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4


def test_a_request_cannot_bring_one(make_llm, tiny_model, tmp_path):
    request = onefit.LoRARequest("dora", 1, make_dora(tiny_model(), tmp_path))
    with pytest.raises(onefit.OnefitError, match="use_dora"):
        make_llm(enable_lora=True).generate("a", lora_request=request)
