"""Mixtures of experts together with the features that are otherwise tested on dense models."""

import json

import fp8_rounding
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from fp8_files import dequantised
from oracle import EXPERTS, KEEP_GRADIENT, QUIET, assert_close, assert_same_gradients, logged, planned
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import onefit
from onefit import LoraConfig, LoRARequest, SamplingParams

long = pytest.mark.long
(IDS,) = oracle.random_ids([40])
ROWS = oracle.random_rows([30, 9, 70, 17])
PROMPTS = oracle.random_ids([3, 33], seed=1)
PAIRS = [{"prompt": ids[:5], "chosen": ids[5:12], "rejected": ids[12:]} for ids in oracle.random_ids([15, 30])]
ON_EXPERTS = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=EXPERTS)
ROUTERS = {"qwen3_moe": "gate", "qwen3_5_moe": "gate", "gpt_oss": "router", "granitemoe": "router"}
WIDE = {"intermediate_size": 512, "moe_intermediate_size": 512}


def mixtures(*usual):
    """The others are long tests."""
    return [each if each in usual else pytest.param(each, marks=long) for each in tiny.MIXTURES]


@pytest.fixture
def on_the_host(monkeypatch):
    monkeypatch.setenv("ONEFIT_PARK_ON_CPU", "1")
    monkeypatch.setenv("ONEFIT_POISON", "1")


def assert_has_pefts_gradient(folder, adapter, output, **options):
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, output, **KEEP_GRADIENT, **options) as trainer:
        reference = oracle.torch_model(folder, adapter)
        assert oracle.greedy(trainer.llm, PROMPTS) == [oracle.torch_greedy(reference, each) for each in PROMPTS]
        trainer.train()
    oracle.torch_loss(reference, ROWS).backward()
    assert_same_gradients(oracle.our_gradients(output), oracle.torch_gradients(reference))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"target_parameters": [*EXPERTS, f"{router}.weight"]}) for family, router in ROUTERS.items()),
        ("gemma4_moe", {"target_modules": "all-linear", "use_dora": True}),
        ("qwen3_5_moe", {"target_modules": "all-linear", "use_dora": True}),
        ("gpt_oss", {"modules_to_save": ["experts", "router"]}),
        ("gemma4_moe", {"modules_to_save": ["router"]}),
    ],
)
def test_adapters_on_routers_have_pefts_gradient(tiny_model, device, tmp_path, family, options):
    adapter = oracle.make_adapter(tiny_model(family), tmp_path / "adapter", **{"target_modules": ["v_proj"]} | options)
    assert_has_pefts_gradient(tiny_model(family), adapter, tmp_path, device=device)


@pytest.mark.parametrize(("family", "wrapper"), [("gemma4_moe", "gemma4"), ("qwen3_5_moe", "qwen3_5_moe")])
def test_adapters_on_a_wrappers_experts_go_to_peft_and_back(tiny_model, make_sft, make_llm, tmp_path, family, wrapper):
    folder = tiny.make_wrapper(tmp_path / "wrapper", tiny_model(family), wrapper)
    trainer = make_sft(ROWS, folder, peft_config=ON_EXPERTS, learning_rate=2e-2)
    trainer.train()
    trainer.save_model(tmp_path / "ours")
    trainer.save_merged(tmp_path / "merged")
    live = oracle.our_logprobs(trainer.llm, IDS)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert_close(live, oracle.torch_logprobs(load(tmp_path / "merged"), IDS))
    theirs = peft.PeftModel.from_pretrained(load(folder), tmp_path / "ours")
    assert_close(live, oracle.torch_logprobs(theirs, IDS))
    theirs.save_pretrained(tmp_path / "peft")
    assert_close(live, oracle.our_logprobs(make_llm(oracle.our_model(folder, tmp_path / "peft")), IDS))


@pytest.mark.parametrize("family", mixtures("qwen3_5_moe"))
def test_tiles_keep_the_gradient_and_the_balancing_loss(tiny_model, device, tmp_path, family):
    coefficient = 0 if family in ("gemma4_moe", "granitemoe") else 0.9  # transformers gives no logits of their routers.
    folder, rows = tiny_model(family, calm=True, **WIDE), oracle.random_rows([500, 70])
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")

    def make(**options):
        options |= KEEP_GRADIENT | {"router_aux_loss_coef": coefficient}
        return oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **options)

    with make(memory_budget=planned(make()).minimum) as trainer:
        assert trainer.plan.settings["mlp_tile_rows"] < 500
        trainer.train()
    reference = oracle.torch_model(folder, adapter)
    loss = oracle.torch_loss(reference, rows)
    for row in rows if coefficient else []:
        logits = reference(torch.tensor([row["input_ids"]]), output_router_logits=True).router_logits
        loss += (
            coefficient / 2 * load_balancing_loss_func(logits, logits[0].shape[1], reference.config.num_experts_per_tok)
        )
    loss.backward()
    assert logged(trainer, "loss") == pytest.approx([loss.item()], abs=1e-4)
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


def make_trainer(method, model, output, **options):
    sampling = {"reward_funcs": oracle.id_sum, "max_completion_length": 8}
    groups = sampling | {"num_generations": 4, "per_device_train_batch_size": 8, "beta": 0.1}
    trainer, own = {
        "sft": (onefit.SFTTrainer, {"train_dataset": ROWS}),
        "dpo": (onefit.DPOTrainer, {}),
        "kto": (onefit.KTOTrainer, {}),
        "orpo": (onefit.ORPOTrainer, {}),
        "grpo": (onefit.GRPOTrainer, groups),
        "rloo": (onefit.RLOOTrainer, groups),
        "online_dpo": (onefit.OnlineDPOTrainer, {"reward_funcs": oracle.id_sum, "max_new_tokens": 8}),
    }[method]
    usual = QUIET | {"dtype": "float32", "max_steps": 2, "learning_rate": 1e-3, "adam_epsilon": 1e-2}
    return trainer(model, output_dir=output, **usual | {"train_dataset": PAIRS} | own | options)


def figures(trainer):
    with trainer:
        trainer.train()
    assert min(logged(trainer, "grad_norm")) > 1e-3
    names = ("loss", "grad_norm", "aux_loss", "experts/max_load")
    return pytest.approx([value for name in names for value in logged(trainer, name)], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("method", "family", "options"),
    [
        ("grpo", "qwen3_moe", {"tensor_parallel_size": 2}),
        pytest.param("grpo", "qwen3_5_moe", {"per_device_train_batch_size": 4}, marks=long),
        pytest.param("sft", "gpt_oss", {"per_device_train_batch_size": 2}, marks=long),
        pytest.param("dpo", "granitemoe", {"tensor_parallel_size": 2}, marks=long),
    ],
)
def test_two_devices_learn_as_one_with_the_balancing_loss(tiny_model, devices, tmp_path, method, family, options):
    def run(**more):
        folder = tiny_model(family, router_aux_loss_coef=0.9)
        return figures(make_trainer(method, folder, tmp_path, peft_config=ON_EXPERTS, **more))

    assert run(device=devices(2), **options).expected == run(device=devices(1))


@pytest.mark.parametrize(
    ("method", "family", "quantization"),
    [
        ("grpo", "qwen3_5_moe", None),
        ("dpo", "gemma4_moe", "fp8"),
        pytest.param("kto", "gpt_oss", None, marks=long),
        pytest.param("orpo", "granitemoe", None, marks=long),
        pytest.param("rloo", "gpt_oss", "bitsandbytes", marks=long),
        pytest.param("online_dpo", "qwen3_moe", None, marks=long),
    ],
)
@pytest.mark.usefixtures("on_the_host")
def test_each_trainer_learns_the_same_with_experts_on_the_host(
    tiny_model, device, tmp_path, method, family, quantization
):
    def make(**options):
        options |= {"device": device, "peft_config": ON_EXPERTS, "quantization": quantization}
        return make_trainer(method, tiny_model(family, layers=4, **WIDE), tmp_path, **options)

    parked = make(memory_budget=planned(make()).minimum)
    assert parked.plan.settings["parked_expert_layers"] >= 3
    assert figures(parked).expected == figures(make())


@long
@pytest.mark.usefixtures("on_the_host")
def test_a_later_trainer_inherits_the_experts_on_the_host(tiny_model, device, tmp_path):
    folder = tiny_model("qwen3_moe", layers=6, **WIDE)

    def run(budget):
        first = make_trainer("sft", folder, tmp_path, device=device, peft_config=ON_EXPERTS, memory_budget=budget)
        first.train()
        later = make_trainer("grpo", first.model, tmp_path, device=device)
        assert ("parked_expert_layers" in later.plan.settings) == bool(budget)
        return figures(later)

    least = planned(make_trainer("sft", folder, tmp_path, device=device, peft_config=ON_EXPERTS)).minimum
    assert run(least).expected == run(None)


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=long)])
@pytest.mark.usefixtures("on_the_host")
def test_requests_bring_adapters_to_experts_on_the_host(tiny_model, make_llm, devices, tmp_path, shards):
    folder = tiny_model("qwen3_moe", layers=4, **WIDE)
    kinds = [{}, {"target_modules": [], "target_parameters": ["experts.down_proj"]}]
    paths = [oracle.make_adapter(folder, tmp_path / str(index), **kind) for index, kind in enumerate(kinds)]
    options = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "max_model_len": 64}
    options |= {"device": devices(shards), "tensor_parallel_size": shards}
    least = max(each.minimum for each in make_llm(folder, **options).plan.devices.values())
    llm = make_llm(folder, memory_budget=least, **options)
    assert llm.plan.settings["parked_expert_layers"] >= 3
    requests = [*(LoRARequest(path.name, index + 1, path) for index, path in enumerate(paths)), None]
    outputs = llm.generate([IDS] * 3, SamplingParams(seed=0, max_tokens=6, logprobs=0), lora_request=requests)
    for path, output in zip([*paths, None], outputs, strict=True):
        oracle.assert_decoded_as_by(oracle.torch_model(folder, path), [output])


@pytest.mark.parametrize("quantization", ["bitsandbytes", "fp8"])
def test_shards_quantise_their_experts_as_one_device_does(tiny_model, make_llm, devices, quantization):
    folder = tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=64)
    split = make_llm(folder, quantization=quantization, device=devices(2), tensor_parallel_size=2)
    assert_close(*(oracle.our_logprobs(each, IDS) for each in (split, make_llm(folder, quantization=quantization))))


def test_the_server_answers_with_an_adapter_on_experts(tiny_model, make_llm, serve, tmp_path):
    folder = tiny_model("gpt_oss")
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    client = serve(make_llm(oracle.our_model(folder, adapter)))
    ask = {"prompt": IDS, "temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    (choice,) = client.post("/v1/completions", **ask).json()["choices"]
    assert choice["token_ids"] == oracle.torch_greedy(oracle.torch_model(folder, adapter), IDS)


def test_accepted_drafts_report_the_routers_choices(tiny_model, make_llm):
    folder = tiny_model("qwen3_moe")
    llm = make_llm(folder, speculative_config={"model": folder, "adaptive": False})
    for output in oracle.generate(llm, PROMPTS, max_tokens=11, n=2, seed=0, ignore_eos=True, routed_experts=True):
        for completion in output.outputs:
            assert completion.num_accepted_tokens > 0
            ids = torch.tensor([output.prompt_token_ids + completion.token_ids[:-1]])
            logits = oracle.torch_model(folder)(ids, output_router_logits=True).router_logits
            assert completion.routed_experts == torch.cat([each.topk(3).indices for each in logits], 1)[-11:].tolist()


@pytest.mark.parametrize("options", [{"num_iterations": 3}, {"max_staleness": 2}])
def test_a_resumed_run_replays_the_same_choices(tiny_model, device, tmp_path, options):
    options |= {"max_steps": 3, "learning_rate": 0.02, "adam_epsilon": 1e-8, "save_strategy": "steps", "save_steps": 1}
    for name, checkpoint in (("whole", None), ("resumed", tmp_path / "whole" / "checkpoint-1")):
        with make_trainer("grpo", tiny_model("qwen3_moe"), tmp_path / name, device=device, **options) as trainer:
            trainer.train(resume_from_checkpoint=checkpoint)
    (stored,) = (tmp_path / "whole" / "checkpoint-1").glob("*rollouts.json")
    assert "routed_experts" in stored.read_text()
    weights = (oracle.saved_weights(tmp_path / name / "checkpoint-3") for name in ("whole", "resumed"))
    assert_close(*weights, 0 if device == "cpu" else 1e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("qwen3_5_moe", marks=pytest.mark.long)])
def test_an_export_in_fp8(tiny_model, make_sft, make_llm, tmp_path, family):
    folder = tiny_model(family, dtype=torch.bfloat16, intermediate_size=64, moe_intermediate_size=64)
    trainer = make_sft(ROWS, folder, peft_config=ON_EXPERTS, learning_rate=2e-2)
    trainer.train()
    trainer.save_merged(tmp_path / "merged")
    trainer.export(tmp_path / "export", format="safetensors", quantization="fp8")
    merged = oracle.torch_model(tmp_path / "merged").state_dict()
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "export", device_map="cpu", output_loading_info=True
    )
    assert not report["missing_keys"]
    for name in (name for name in merged if name.endswith(tuple(EXPERTS))):
        rounded = fp8_rounding.rounded_by_row(merged[name].flatten(0, 1)).view(merged[name].shape)
        assert_close(theirs.get_parameter(name).float(), rounded, 0)
    ignored = json.loads((tmp_path / "export" / "config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", "model.layers.0.mlp.gate"} <= set(ignored)
    plain = oracle.torch_model(dequantised(tmp_path / "export", tmp_path / "plain"))
    assert_close(oracle.our_logprobs(make_llm(tmp_path / "export"), IDS), oracle.torch_logprobs(plain, IDS))
