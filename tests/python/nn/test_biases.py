"""LoRA's `bias` against PEFT."""

import oracle
import peft
import pytest
import torch
from oracle import IN_ORDER, KEEP_GRADIENT, assert_close, assert_same_gradients, logged
from packing import quantised, with_weights

import onefit

ROWS = oracle.random_rows([70, 9, 33], unlabelled=4)
PROMPTS = oracle.random_ids([40, 3])
SOME = ["q_proj", "v_proj"]  # One matrix with k_proj, whose bias "lora_only" leaves alone.

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make_adapter(model_folder, folder, **options):
    """Neither its B nor its biases are as at the start."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **{"bias": "all", "target_modules": SOME} | options)
    model = peft.get_peft_model(oracle.torch_model(model_folder), config)
    for name, weight in model.named_parameters():
        if weight.requires_grad and ("lora_B" in name or name.endswith(".bias")):
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return folder


def pefts_gradients(folder, adapter, dtype=torch.float32):
    reference = oracle.torch_model(folder, adapter, dtype)
    oracle.torch_loss(reference, ROWS).backward()
    for name, weight in reference.named_parameters():
        if ".original_module." in name:  # PEFT marks its bias, and never uses it.
            weight.requires_grad = False
    return oracle.torch_gradients(reference)


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        ("qwen2", {}, {"bias": "lora_only"}),
        ("opt", {}, {"layers_to_transform": [1]}),
        ("opt350", {}, {"modules_to_save": ["fc1", "final_layer_norm"]}),
        ("gpt2", {}, {"target_modules": ["c_attn"]}),
        ("granite", {}, {"target_modules": ["k_proj", "down_proj"], "use_dora": True}),
        ("lfm2", {"conv_bias": True}, {}),
        ("gpt_oss", {}, {}),
        ("gpt_oss", {}, {"bias": "lora_only", "target_parameters": [*oracle.EXPERTS, "router.weight"]}),
        ("llama", {}, {}),
    ],
)
@pytest.mark.parametrize("tight", [pytest.param(False, marks=pytest.mark.long), True], ids=["roomy", "tight"])
def test_gradients(tiny_model, device, tmp_path, monkeypatch, family, config, options, tight):
    monkeypatch.setenv("ONEFIT_POISON", "1")
    folder = tiny_model(family, **config)
    adapter = make_adapter(folder, tmp_path / "adapter", **options)

    def make_trainer(budget):
        model = oracle.our_model(folder, adapter)
        return oracle.sft_trainer(model, ROWS, tmp_path, device, memory_budget=budget, **KEEP_GRADIENT)

    with make_trainer(oracle.planned(make_trainer(None)).minimum if tight else None) as trainer:
        trainer.train()
        oracle.assert_exact(trainer)
    assert_same_gradients(oracle.our_gradients(tmp_path), pefts_gradients(folder, adapter))


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "nf4"])
def test_bfloat16_errs_at_most_twice_as_much_as_peft(tiny_model, device, tmp_path, packed):
    folder = plain = tiny_model("qwen2", hidden_size=128, intermediate_size=256, dtype=torch.bfloat16)
    adapter = make_adapter(folder, tmp_path / "adapter")
    if packed:
        stored, unpacked = quantised(folder)
        folder = with_weights(plain, tmp_path / "packed", stored)
        plain = with_weights(plain, tmp_path / "plain", unpacked)
    model = oracle.our_model(folder, adapter)
    with oracle.sft_trainer(model, ROWS, tmp_path, device, dtype="bfloat16", **KEEP_GRADIENT) as trainer:
        trainer.train()
    exact = {name: each for name, each in pefts_gradients(plain, adapter).items() if name.endswith(".bias")}

    def error(gradients):
        return (oracle.flat({name: gradients[name] for name in exact}) - oracle.flat(exact)).norm()

    assert error(oracle.our_gradients(tmp_path)) <= 2 * error(pefts_gradients(plain, adapter, torch.bfloat16))


@pytest.mark.parametrize(("family", "bias", "shards"), [("opt", "all", 2), ("qwen2", "lora_only", 1)])
def test_shards_and_replicas(tiny_model, devices, tmp_path, family, bias, shards):
    adapter = make_adapter(folder := tiny_model(family), tmp_path / "adapter", bias=bias)
    options = KEEP_GRADIENT | {"tensor_parallel_size": shards}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, tmp_path, devices(2), **options) as trainer:
        trainer.train()
    assert_same_gradients(oracle.our_gradients(tmp_path), pefts_gradients(folder, adapter))


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_training_follows_trl_and_the_result_loads_everywhere(tiny_model, make_llm, device, tmp_path, bias):
    adapter = make_adapter(folder := tiny_model("opt"), tmp_path / "adapter", bias=bias)
    options = IN_ORDER | {"max_steps": 4, "per_device_train_batch_size": 3, "learning_rate": 2e-3, "weight_decay": 0.5}
    options["adam_epsilon"] = 1e-4  # The gradient of the keys' bias is rounding alone.
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, tmp_path, device, **options) as ours:
        ours.train()
        ours.save_model(tmp_path / "trained")
        ours.save_merged(tmp_path / "merged")
        scores = oracle.our_logprobs(ours.llm, PROMPTS[0])
    theirs = oracle.trained_by_trl(oracle.torch_model(folder, adapter), ROWS, tmp_path, **options)
    assert logged(ours, "grad_norm") == pytest.approx(logged(theirs, "grad_norm"), rel=1e-4)
    assert_close(oracle.saved_weights(tmp_path / "trained"), peft.get_peft_model_state_dict(theirs.model))
    for saved in (oracle.torch_model(folder, tmp_path / "trained"), oracle.torch_model(tmp_path / "merged")):
        assert_close(scores, oracle.torch_logprobs(saved, PROMPTS[0]))
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "trained"), PROMPTS[0]), scores)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_a_new_adapter_has_pefts_count(tiny_model, bias):
    ours = onefit.get_peft_model(tiny_model("opt"), config := peft.LoraConfig(bias=bias))
    theirs = peft.get_peft_model(oracle.torch_model(tiny_model("opt")), config)
    assert ours.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()


@pytest.mark.parametrize(("bias", "dtype"), [("all", "float32"), ("lora_only", "bfloat16")])
def test_a_run_resumes(tiny_model, device, tmp_path, bias, dtype):
    def run(name, checkpoint=None):
        options = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2, "dtype": dtype}
        lora = onefit.LoraConfig(bias=bias)
        with oracle.sft_trainer(tiny_model("opt"), ROWS, tmp_path / name, device, lora=lora, **options) as trainer:
            trainer.train(checkpoint)
        return logged(trainer, "loss"), oracle.saved_weights(tmp_path / name / "checkpoint-4")

    if dtype != "float32" and not device.startswith("cpu"):
        pytest.skip("A GPU adds some gradients in an order that varies.")
    oracle.assert_learns_and_resumes(run, tmp_path, device)


def test_the_reference_keeps_the_old_biases_and_a_generating_device_gets_the_new(tiny_model, device, tmp_path):
    lora = onefit.LoraConfig(bias="all", lora_alpha=0)  # So that only the biases matter.
    options = {"max_steps": 3, "learning_rate": 1e-2, "beta": 0.1, "generation_device": "cpu:1", "lora": lora}
    with oracle.grpo_trainer(tiny_model("opt"), oracle.id_sum, PROMPTS, tmp_path, device, **options) as trainer:
        trainer.train()
    first, *later = logged(trainer, "kl")
    assert first < 1e-7 and min(later) > 1e-4
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4


def test_a_request_brings_such_an_adapter_only_to_a_model_without_biases(make_llm, tiny_model, tmp_path):
    def ask(family):
        request = onefit.LoRARequest(family, 1, make_adapter(tiny_model(family), tmp_path / family))
        params = onefit.SamplingParams(max_tokens=1, prompt_logprobs=0)
        return make_llm(tiny_model(family), enable_lora=True).generate([PROMPTS[0]], params, lora_request=request)[0]

    ours = oracle.prompt_logprobs(ask("llama"))
    assert_close(ours, oracle.torch_logprobs(oracle.torch_model(tiny_model(), tmp_path / "llama"), PROMPTS[0]))
    with pytest.raises(onefit.OnefitError, match='bias="all", and a request cannot'):
        ask("qwen2")
