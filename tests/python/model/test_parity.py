"""Every family against transformers, PEFT and TRL."""

import oracle
import pytest
import tiny
import torch
import transformers
from oracle import IN_ORDER, KEEP_GRADIENT, assert_close, assert_same_gradients, logged

import onefit

every_family = pytest.mark.parametrize("family", tiny.FAMILIES)
lora_and_full = pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])


@pytest.fixture(scope="module")
def adapter_for(tmp_path_factory):
    made = {}

    def adapter(folder, wanted=True):
        if wanted and folder not in made:
            made[folder] = oracle.make_adapter(folder, tmp_path_factory.mktemp("adapter"))
        return made[folder] if wanted else None

    return adapter


@every_family
@lora_and_full
def test_log_probabilities_of_prompts_and_of_decoded_tokens(tiny_model, adapter_for, device, family, lora):
    folder = tiny_model(family)
    reference = oracle.torch_model(folder, adapter_for(folder, lora))
    with oracle.engine(oracle.our_model(folder, adapter_for(folder, lora)), device, max_num_seqs=4) as llm:
        prompts = oracle.random_ids([70, 2, 17])
        outputs = oracle.generate(llm, prompts, seed=0, max_tokens=20, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    for output in outputs:
        (completion,) = output.outputs
        ours = torch.cat([oracle.prompt_logprobs(output), oracle.drawn_logprobs(completion)])
        assert_close(ours, oracle.torch_logprobs(reference, output.prompt_token_ids + completion.token_ids))


@every_family
@lora_and_full
@pytest.mark.parametrize("recompute", [False, True], ids=["kept", "recomputed"])
def test_gradients(tiny_model, adapter_for, device, tmp_path, family, lora, recompute):
    folder = tiny_model(family, layers=3)
    adapter = adapter_for(folder, lora)
    rows = oracle.random_rows([300, 9, 70, 33], unlabelled=0 if lora else 8)
    rows[0]["input_ids"][20] = rows[0]["labels"][20] = tiny.PAD_ID  # Its embedding gets no gradient.

    def make_trainer(**options):
        return oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **KEEP_GRADIENT, **options)

    (planned,) = make_trainer().plan.devices.values()
    with make_trainer(memory_budget=planned.minimum if recompute else None) as trainer:
        settings = trainer.plan.settings
        assert (settings["recomputed_layers"] > 0 or "recomputed_mixers" in settings) == recompute
        trainer.train()

    reference = oracle.torch_model(folder, adapter)
    loss = oracle.torch_loss(reference, rows)
    loss.backward()
    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-4)
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize("family", ["llama", "opt350", "lfm2", "qwen3_5", "gemma4", "gpt_oss"])
def test_gradients_when_only_mixers_are_recomputed(tiny_model, adapter_for, tmp_path, family):
    folder = tiny_model(family, layers=3)
    adapter = adapter_for(folder)
    rows = oracle.random_rows([150, 9])

    def make_trainer(**options):
        return oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, "cpu", **KEEP_GRADIENT, **options)

    (planned,) = make_trainer().plan.devices.values()
    budgets = range(planned.minimum, planned.total, (planned.total - planned.minimum) // 40)
    trainers = (make_trainer(memory_budget=budget) for budget in budgets)
    with next(each for each in trainers if "recomputed_mixers" in each.plan.settings) as trainer:
        trainer.train()

    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"target_modules": ["lm_head"]}),
        ("qwen3", {"target_modules": ["k_proj", "up_proj", "lm_head"], "use_rslora": True}),
        ("qwen2", {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}),
        ("opt350", {"target_modules": ["out_proj"], "layers_to_transform": [0]}),
        ("opt350", {"target_modules": ["project_out"]}),
        ("llama", {"rank_pattern": {"k_proj": 11}, "alpha_pattern": {"up_proj": 40}}),
        ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma3", {"target_modules": ["down_proj"], "modules_to_save": ["k_norm", "post_attention_layernorm"]}),
        ("gpt2", {"target_modules": ["c_fc"], "layers_to_transform": [1], "modules_to_save": ["wpe"]}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gradients_of_adapters_on_some_modules(tiny_model, device, tmp_path, family, options):
    folder = tiny_model(family)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", **options)
    rows = oracle.random_rows([40, 9], unlabelled=4)
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **KEEP_GRADIENT) as trainer:
        trainer.train()
    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@every_family
@lora_and_full
def test_twenty_sft_steps_follow_trl(tiny_model, adapter_for, device, tmp_path, family, lora):
    folder = tiny_model(family, calm=True) if family == "gpt_oss" else tiny_model(family)
    adapter = adapter_for(folder, lora)
    rows = oracle.random_rows([12, 30, 7, 21, 16, 9, 25], unlabelled=3)
    rate = 4e-3 if family == "granitemoe" else 2e-3  # Its multipliers damp each step.
    options = IN_ORDER | {"max_steps": 20, "per_device_train_batch_size": 3, "learning_rate": rate}
    options |= {"weight_decay": 0.1, "warmup_steps": 3, "lr_scheduler_type": "cosine"}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **options) as ours:
        ours.train()
    theirs = oracle.trained_by_trl(oracle.torch_model(folder, adapter), rows, tmp_path, **options)

    assert logged(ours, "loss")[-1] < logged(ours, "loss")[0] - 0.2
    for name in ("loss", "entropy", "mean_token_accuracy", "num_tokens", "epoch"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), abs=1e-3), name
    for name in ("grad_norm", "learning_rate"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-3), name


@every_family
@lora_and_full
def test_bfloat16_errs_at_most_twice_as_much_as_transformers(tiny_model, adapter_for, device, tmp_path, family, lora):
    # In so few rows, one choice that rounding tips would outweigh all else. So each token takes every expert.
    folder = tiny_model(family, **tiny.with_every_expert(family))
    adapter = adapter_for(folder, lora)
    rows = oracle.random_rows([100, 60])

    def reference(dtype):
        model = oracle.torch_model(folder, adapter, dtype)
        oracle.torch_loss(model, rows).backward()
        return oracle.torch_logprobs(model, rows[0]["input_ids"]).detach(), oracle.torch_gradients(model)

    model = oracle.our_model(folder, adapter)
    options = KEEP_GRADIENT | {"dtype": "bfloat16", "max_model_len": 128}
    with oracle.sft_trainer(model, rows, tmp_path, device, **options) as trainer:
        logprobs = oracle.our_logprobs(trainer.llm, rows[0]["input_ids"])
        trainer.train()
    exact_logprobs, exact_gradients = reference(torch.float32)

    def errors(logprobs, gradients):
        differences = [(gradients[name] - exact).flatten() for name, exact in exact_gradients.items()]
        return torch.stack([(logprobs - exact_logprobs).norm(), torch.cat(differences).norm()])

    ratios = errors(logprobs, oracle.our_gradients(tmp_path)) / errors(*reference(torch.bfloat16))
    assert ratios.min() > 0.01
    assert ratios.max() <= 2


@every_family
def test_a_trained_adapter_and_its_merge_load_in_peft_and_transformers(tiny_model, device, tmp_path, family):
    folder = tiny_model(family)
    lora = onefit.LoraConfig(r=3, target_modules="all-linear")
    (ids,) = oracle.random_ids([20], seed=1)
    rows = oracle.random_rows([30, 40])
    with oracle.sft_trainer(folder, rows, tmp_path, device, lora=lora, learning_rate=1e-2, max_steps=3) as trainer:
        trainer.train()
        trainer.save_model(tmp_path / "adapter")
        trainer.save_merged(tmp_path / "merged")
        live = oracle.our_logprobs(trainer.llm, ids)

    assert (live - oracle.torch_logprobs(oracle.torch_model(folder), ids)).abs().max() > 0.05
    adapted = oracle.torch_model(folder, tmp_path / "adapter")
    assert_close(live, oracle.torch_logprobs(adapted, ids))
    assert_close(oracle.torch_model(tmp_path / "merged").state_dict(), adapted.merge_and_unload().state_dict(), 1e-6)


def test_the_real_model_writes_what_transformers_writes(real_model, device):
    messages = [{"role": "user", "content": "Name three rivers, and say where they flow."}]
    with oracle.engine(real_model, device, max_model_len=128, max_num_seqs=1) as llm:
        params = onefit.SamplingParams(temperature=0, max_tokens=24)
        (output,) = llm.chat(messages, params, use_tqdm=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = oracle.torch_model(real_model).generate(**inputs, do_sample=False, max_new_tokens=24)
    assert output.outputs[0].text == tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], True)
