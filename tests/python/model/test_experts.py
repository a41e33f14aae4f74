"""What mixtures of experts have beyond the tests that all families pass."""

import json
import re
import shutil
import subprocess
import sys
import time

import datasets
import oracle
import peft
import pytest
import tiny
import torch
import transformers
import trl
from huggingface_hub import snapshot_download
from oracle import (
    EXPERTS,
    IN_ORDER,
    KEEP_GRADIENT,
    QUIET,
    TRL_ON_CPU,
    assert_close,
    assert_exact,
    assert_same_gradients,
    logged,
    planned,
)
from safetensors.torch import save_file
from sweep import MODELS, NF4, quantise_in_place
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import onefit
from onefit import LoraConfig, OnefitError
from onefit.cli import main

(IDS,) = oracle.random_ids([40])
ROWS = oracle.random_rows([30, 9, 70, 17])
PROMPTS = oracle.random_ids([3, 33], seed=1)
SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION = LoraConfig(target_modules=["q_proj", "v_proj"])

# What the process holds at its peak, beyond its arena and the plan's host memory.
UNPLANNED_BYTES = r"""
import re, sys, onefit

def status(field):
    return int(re.search(field + r":\s*(\d+)", open("/proc/self/status").read())[1]) * 1024

idle = status("VmRSS")
options = dict(device="cpu", max_model_len=32, skip_tokenizer_init=True)
try:
    onefit.LLM(sys.argv[1], memory_budget="1MiB", **options)
except onefit.DoesNotFit as refusal:
    llm = onefit.LLM(sys.argv[1], memory_budget=refusal.plan.devices["cpu:0"].minimum, **options)
assert llm.plan.settings["parked_expert_layers"] > 2
print(status("VmHWM") - idle - llm.memory()["cpu:0"]["arena"] - llm.plan.host)
"""


def rewritten(folder, to, tensors, **fields):
    shutil.copytree(folder, to)
    save_file({name: each.contiguous() for name, each in tensors.items()}, to / "model.safetensors", {"format": "pt"})
    (to / "config.json").write_text(json.dumps(json.loads((to / "config.json").read_text()) | fields))
    return to


def assert_trains_and_writes_as(reference, trainer, output_dir):
    """The trainer has `KEEP_GRADIENT`, the rows `ROWS` and no learning rate."""
    trainer.train()
    assert oracle.greedy(trainer.llm, PROMPTS) == [oracle.torch_greedy(reference, each) for each in PROMPTS]
    oracle.torch_loss(reference, ROWS).backward()
    assert_same_gradients(oracle.our_gradients(output_dir), oracle.torch_gradients(reference))


@pytest.fixture
def frozen_sft(closing, tmp_path, device):
    def make(model, **options):
        options = {"device": device, "learning_rate": 0.0} | KEEP_GRADIENT | options
        return closing(oracle.sft_trainer(model, ROWS, tmp_path, **options))

    return make


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_files_with_the_names_of_memory_load_too(tiny_model, make_llm, tmp_path, family):
    reference = oracle.torch_model(tiny_model(family))
    assert oracle.saved_weights(tiny_model(family)).keys() != reference.state_dict().keys()
    fused = rewritten(tiny_model(family), tmp_path / "fused", reference.state_dict())
    assert_close(oracle.our_logprobs(make_llm(fused), IDS), oracle.torch_logprobs(reference, IDS))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss", "gemma4_moe"])
def test_a_save_has_the_tensors_that_transformers_saves(tiny_model, frozen_sft, tmp_path, family):
    frozen_sft(tiny_model(family)).save_model(tmp_path / "saved")
    assert_close(oracle.saved_weights(tmp_path / "saved"), oracle.saved_weights(tiny_model(family)), 0)


def test_a_missing_or_a_surplus_expert_is_refused(tiny_model, make_llm, tmp_path):
    folder, name = tiny_model("qwen3_moe"), "model.layers.1.mlp.experts.{}.up_proj.weight"
    tensors = oracle.saved_weights(folder)
    tensors[name.format(8)] = tensors[name.format(7)].clone()
    with pytest.raises(OnefitError, match=r"experts\.8\.up_proj.*no place"):
        make_llm(rewritten(folder, tmp_path / "surplus", tensors))
    del tensors[name.format(8)], tensors[name.format(3)]
    with pytest.raises(OnefitError, match=r"lacks the tensor .*experts\.3\.up_proj"):
        make_llm(rewritten(folder, tmp_path / "missing", tensors))


def test_a_qwen_with_dense_layers_and_renormalised_weights(tiny_model, frozen_sft, tmp_path):
    folder = tiny_model("qwen3_moe", layers=3, mlp_only_layers=[1], norm_topk_prob=True)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", SEVEN)
    trainer = frozen_sft(oracle.our_model(folder, adapter))
    assert_trains_and_writes_as(oracle.torch_model(folder, adapter), trainer, tmp_path)


@pytest.mark.parametrize(
    ("family", "options", "trains_experts"),
    [
        *((family, {"target_modules": "all-linear"}, family == "qwen3_moe") for family in tiny.MIXTURES),
        ("qwen3_moe", {"target_modules": SEVEN}, True),
        ("qwen3_moe", {"target_modules": ["gate", "v_proj"]}, False),
        ("qwen3_moe", {"target_modules": r".*\.down_proj"}, True),
        ("qwen3_5_moe", {"target_modules": SEVEN}, False),
        (
            "gemma4_moe",
            {"target_modules": ["proj"], "target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 5}},
            True,
        ),
        ("granitemoe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "router.weight"]}, True),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"]}, True),
    ],
)
def test_targets_mean_what_they_mean_to_peft(tiny_model, make_sft, tmp_path, caplog, family, options, trains_experts):
    folder = tiny_model(family)
    trainer = make_sft(ROWS, folder, peft_config=LoraConfig(r=3, **options), learning_rate=2e-2)
    trainer.train()
    assert ("The adapter trains the routed experts" if trains_experts else "experts are not trained") in caplog.text
    trainer.save_model(tmp_path / "ours")
    trainer.save_merged(tmp_path / "merged")
    peft.get_peft_model(oracle.torch_model(folder), peft.LoraConfig(r=3, **options)).save_pretrained(tmp_path / "peft")
    ours, theirs = (oracle.saved_weights(tmp_path / each) for each in ("ours", "peft"))
    assert {name: each.shape for name, each in ours.items()} == {name: each.shape for name, each in theirs.items()}
    live = oracle.our_logprobs(trainer.llm, IDS)
    assert (live - oracle.torch_logprobs(oracle.torch_model(folder), IDS)).abs().max() > 0.01
    assert_close(live, oracle.torch_logprobs(oracle.torch_model(folder, tmp_path / "ours"), IDS))
    assert_close(live, oracle.torch_logprobs(oracle.torch_model(tmp_path / "merged"), IDS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["gate_proj"]}, "both gate_proj and up_proj"),
        ({"target_parameters": ["experts.up_proj"]}, 'no matrix is called "experts.up_proj"'),
        ({"target_parameters": EXPERTS, "lora_dropout": 0.1}, "neither lora_dropout nor use_dora"),
        ({"target_modules": "all-linear", "use_dora": True}, "neither lora_dropout nor use_dora"),
    ],
)
def test_what_peft_refuses_on_experts_is_refused(tiny_model, make_sft, options, message):
    with pytest.raises(OnefitError, match=message):
        make_sft(ROWS, tiny_model("qwen3_moe"), peft_config=LoraConfig(**options))


def test_a_run_on_experts_resumes_exactly(tiny_model, make_sft, tmp_path):
    options = {"peft_config": LoraConfig(r=3, target_modules="all-linear"), "max_steps": 4, "save_steps": 2}
    whole, resumed = (
        make_sft(ROWS, tiny_model("qwen3_moe"), output_dir=tmp_path / each, learning_rate=1e-2, **options)
        for each in ("whole", "resumed")
    )
    whole.train()
    resumed.train(resume_from_checkpoint=tmp_path / "whole" / "checkpoint-2")
    assert_close(*(oracle.saved_weights(tmp_path / each / "checkpoint-4") for each in ("whole", "resumed")), 1e-4)


@pytest.fixture(scope="module")
def shipped_gpt_oss(tiny_model, tmp_path_factory):
    """A folder in MXFP4, and one with what transformers makes of that."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder, root = tiny_model("gpt_oss", layers=3), tmp_path_factory.mktemp("mxfp4")
    packed, dense = oracle.saved_weights(folder), oracle.saved_weights(folder)
    torch.manual_seed(0)
    for name in [name for name in dense if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    shipped = rewritten(folder, root / "shipped", packed, quantization_config={"quant_method": "mxfp4"})
    return shipped, rewritten(folder, root / "dense", dense)


def test_mxfp4_trains_as_it_is_shipped_and_merges(shipped_gpt_oss, frozen_sft, tmp_path):
    shipped, dense = shipped_gpt_oss
    adapter = oracle.make_adapter(dense, tmp_path / "adapter")
    trainer, reference = frozen_sft(oracle.our_model(shipped, adapter)), oracle.torch_model(dense, adapter)
    assert_trains_and_writes_as(reference, trainer, tmp_path)
    trainer.save_merged(tmp_path / "merged")
    merged = oracle.torch_model(tmp_path / "merged").state_dict()
    torch.testing.assert_close(merged, reference.merge_and_unload().state_dict(), rtol=2**-8, atol=1e-6)

    onefit.AutoModelForCausalLM.from_pretrained(shipped, dtype="float32").save_pretrained(tmp_path / "again")
    assert_close(oracle.saved_weights(tmp_path / "again"), oracle.saved_weights(shipped), 0)


@pytest.mark.parametrize("shards", [1, 2])
def test_mxfp4_trains_from_the_host(shipped_gpt_oss, frozen_sft, devices, tmp_path, monkeypatch, shards):
    monkeypatch.setenv("ONEFIT_PARK_ON_CPU", "1")
    shipped, dense = shipped_gpt_oss
    adapter = oracle.make_adapter(dense, tmp_path / "adapter")

    def make(**options):
        return frozen_sft(
            oracle.our_model(shipped, adapter), device=devices(shards), tensor_parallel_size=shards, **options
        )

    trainer = make(memory_budget=max(each.minimum for each in make().plan.devices.values()))
    assert trainer.plan.settings["parked_expert_layers"] == 3
    assert_trains_and_writes_as(oracle.torch_model(dense, adapter), trainer, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe"])
def test_experts_are_quantised_to_nf4_while_they_load(tiny_model, frozen_sft, tmp_path, family):
    folder = tiny_model(family, dtype=torch.bfloat16, intermediate_size=64, moe_intermediate_size=64)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    reference = oracle.torch_model(folder)
    quantise_in_place(reference)
    model = onefit.AutoModelForCausalLM.from_pretrained(folder, quantization_config=NF4)
    reference = peft.PeftModel.from_pretrained(reference, adapter, is_trainable=True).eval()
    assert_trains_and_writes_as(reference, frozen_sft(oracle.our_model(model, adapter)), tmp_path)


@pytest.mark.parametrize(
    ("family", "lora", "shards"),
    [
        ("qwen3_moe", True, 2),
        ("gpt_oss", False, 2),
        ("qwen3_5_moe", True, 2),
        ("gemma4_moe", False, 2),
        ("qwen3_moe", True, 1),
    ],
)
def test_shards_and_replicas_give_transformers_gradient(
    tiny_model, frozen_sft, devices, tmp_path, family, lora, shards
):
    folder = tiny_model(family)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter") if lora else None
    trainer = frozen_sft(oracle.our_model(folder, adapter), device=devices(2), tensor_parallel_size=shards)
    assert_trains_and_writes_as(oracle.torch_model(folder, adapter), trainer, tmp_path)
    assert_close(oracle.saved_weights(tmp_path / "checkpoint-1"), oracle.saved_weights(adapter or folder), 0)


def test_with_every_token_at_the_same_experts_the_peak_is_the_plans(tiny_model, frozen_sft, tmp_path):
    tensors = oracle.saved_weights(tiny_model("gpt_oss"))
    for name in (name for name in tensors if name.endswith("router.bias")):
        tensors[name][[1, 4]] += 30
    folder = rewritten(tiny_model("gpt_oss"), tmp_path / "skewed", tensors)
    trainer = frozen_sft(folder)
    assert_trains_and_writes_as(oracle.torch_model(folder), trainer, tmp_path)
    assert_exact(trainer)
    tokens = sum(len(row["input_ids"]) for row in ROWS)
    assert trainer.state.expert_load == [[0, tokens, 0, 0, tokens, 0]] * 2
    assert (logged(trainer, "experts/max_load"), logged(trainer, "experts/idle")) == ([3], [pytest.approx(2 / 3)])
    assert len(re.findall(r"<title>\d, \d: 3.00", (tmp_path / "report.html").read_text())) == 4


@pytest.mark.parametrize(("family", "lora"), [("qwen3_moe", True), ("gpt_oss", False), ("qwen3_5_moe", True)])
def test_the_balancing_loss_is_trls_for_batches_of_one_row(tiny_model, device, tmp_path, family, lora):
    folder = tiny_model(family, router_aux_loss_coef=0.9)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter") if lora else None
    options = IN_ORDER | oracle.LAST_GRADIENT | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), ROWS, tmp_path, device, **options) as ours:
        ours.train()
        evaluated = ours.evaluate(ROWS[:1])
    keeper, rows = oracle.GradientKeeper(), datasets.Dataset.from_list(ROWS)
    args = trl.SFTConfig(tmp_path / "trl", **TRL_ON_CPU, **QUIET | options | {"save_strategy": "no"})
    model, tokenizer = oracle.torch_model(folder, adapter), tiny.make_tokenizer()
    theirs = trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[keeper])
    theirs.train()
    for name in ("loss", "aux_loss", "grad_norm"):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), rel=1e-4), name
    assert_same_gradients(oracle.our_gradients(tmp_path, 2), keeper.gradients)
    expected = theirs.evaluate(rows.select([0]))
    for name in ("eval_loss", "eval_aux_loss"):
        assert evaluated[name] == pytest.approx(expected[name], rel=1e-4)


def test_a_shared_prompt_counts_in_the_balancing_loss_of_each_completion(tiny_model, device, tmp_path):
    folder, sampled = tiny_model("qwen3_moe"), []

    def equal(prompts, completion_ids, **_):
        sampled.extend(prompt + completion for prompt, completion in zip(prompts, completion_ids, strict=True))
        return [0.0] * len(prompts)

    with oracle.grpo_trainer(folder, equal, PROMPTS, tmp_path, device, router_aux_loss_coef=2, **KEEP_GRADIENT) as ours:
        ours.train()
    reference = oracle.torch_model(folder)
    logits = (reference(torch.tensor([ids[:-1]]), output_router_logits=True).router_logits for ids in sampled)
    loss = torch.stack([load_balancing_loss_func(each, 8, 3) for each in logits]).mean()
    (2 * loss + 0 * sum(each.sum() for each in reference.parameters())).backward()
    assert logged(ours, "aux_loss") == pytest.approx([loss.item()], abs=1e-4)
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize("family", ["llama", "gemma4_moe"])
def test_a_coefficient_needs_a_balancing_loss(tiny_model, make_sft, family):
    with pytest.raises(OnefitError, match=r"router_aux_loss_coef is 0\.1"):
        make_sft(ROWS, tiny_model(family), router_aux_loss_coef=0.1)


def test_generation_reports_the_routers_choices(tiny_model, make_llm):
    reference = oracle.torch_model(tiny_model("qwen3_moe"))
    llm = make_llm(tiny_model("qwen3_moe"), max_num_batched_tokens=16)
    for output in oracle.generate(llm, PROMPTS, max_tokens=5, n=2, seed=0, ignore_eos=True, routed_experts=True):
        for completion in output.outputs:
            ids = torch.tensor([output.prompt_token_ids + completion.token_ids[:-1]])
            logits = reference(ids, output_router_logits=True).router_logits
            assert completion.routed_experts == torch.cat([each.topk(3).indices for each in logits], 1)[-5:].tolist()


def test_an_update_replays_the_samplers_choices(tiny_model, device, tmp_path):
    """After a large step the routers would choose otherwise."""

    def loads(**options):
        options |= {"max_steps": 2, "learning_rate": 0.05, "lr_scheduler_type": "constant", "save_strategy": "steps"}
        prompts = [[5], [77]]  # So that every position is one that was sampled at.
        with oracle.grpo_trainer(tiny_model("qwen3_moe"), oracle.id_sum, prompts, tmp_path, device, **options) as run:
            run.train()
            return run.state.expert_load

    load = loads(num_iterations=2)
    stored = json.loads((tmp_path / "checkpoint-2" / "rollouts.json").read_text())["rollouts"]
    choices = torch.tensor(
        [int(expert) for each in stored for expert in " ".join(each["routed_experts"]).split()]
    ).view(-1, 2, 3)
    assert load == [(2 * choices[:, layer].flatten().bincount(minlength=8)).tolist() for layer in range(2)]


class TestOnTheHost:
    @pytest.fixture(autouse=True)
    def _offload_and_poison(self, monkeypatch):
        monkeypatch.setenv("ONEFIT_PARK_ON_CPU", "1")
        monkeypatch.setenv("ONEFIT_POISON", "1")

    @pytest.mark.parametrize(("share", "nf4"), [(0, False), (0.45, False), (0, True)])
    def test_training_streams_them(self, tiny_model, frozen_sft, tmp_path, share, nf4):
        folder = tiny_model("qwen3_moe", layers=6, moe_intermediate_size=256, dtype=torch.bfloat16)
        adapter = oracle.make_adapter(folder, tmp_path / "adapter")
        reference = oracle.torch_model(folder)
        if nf4:
            quantise_in_place(reference)

        def make(budget):
            model = onefit.AutoModelForCausalLM.from_pretrained(folder, quantization_config=NF4 if nf4 else None)
            return frozen_sft(oracle.our_model(model, adapter), memory_budget=budget)

        free, stacks = make(None), 8 * 3 * 64 * 256 * (0.5 if nf4 else 4)
        trainer = make(planned(free).minimum + int(share * 4 * stacks))
        layers = trainer.plan.settings["parked_expert_layers"]
        assert trainer.plan.host > free.plan.host + layers * stacks
        reference = peft.PeftModel.from_pretrained(reference, adapter, is_trainable=True).eval()
        assert_trains_and_writes_as(reference, trainer, tmp_path)
        trainer.save_merged(tmp_path / "merged")  # In so small a plan, its buffers may be the peak.
        assert_exact(trainer)

    @pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.long)])
    def test_loading_holds_no_more_than_the_plan_counts(self, tiny_model, family):
        def unplanned(layers):  # Their experts have 9 or 12 MiB each.
            folder = tiny_model(family, layers=layers, intermediate_size=2048, moe_intermediate_size=2048)
            return int(subprocess.check_output([sys.executable, "-c", UNPLANNED_BYTES, folder]))

        few = unplanned(3)
        assert -8 * 2**20 < unplanned(12) < few + 4 * 2**20 < 40 * 2**20

    @pytest.mark.parametrize("cached", [False, True])
    def test_generation_reads_or_caches_them(self, tiny_model, make_llm, cached):
        folder = tiny_model("gpt_oss", layers=8, num_local_experts=16, intermediate_size=2048)
        expert = 3 * 64 * 2048 * 4
        least = planned(make_llm(folder)).minimum
        # Pages get a sixteenth of the budget first. With a GPU's overhead, smaller experts would all fit in that.
        llm = make_llm(folder, memory_budget=int(least * 1.07) + 4 * 8 * expert if cached else least)
        assert llm.plan.settings["parked_expert_layers"] >= 3
        assert (llm.plan.settings["cached_experts"] > 0) == cached
        outputs = oracle.generate(llm, PROMPTS, max_tokens=12, seed=0, ignore_eos=True, logprobs=0)
        oracle.assert_decoded_as_by(oracle.torch_model(folder), outputs)


@pytest.mark.parametrize("shape", ["qwen3.5-35b-a3b", "gemma-4-26b-a4b", "gpt-oss-120b"])
@pytest.mark.parametrize(
    ("command", "card"),
    [
        pytest.param(command, card, marks=[] if (command, card) == ("sft", "rtx4090") else pytest.mark.long)
        for command in ("generate", "sft", "grpo")
        for card in ("rtx4090", "a100-40gb", "h100")
    ],
)
def test_the_large_ones_fit_any_card_and_are_planned_in_three_seconds(capsys, shape, command, card):
    lora = [] if command == "generate" else ["--use_peft", "--lora_target_modules", "q_proj", "v_proj"]
    began = time.process_time()
    assert main(["plan", command, f"--model={MODELS / shape}", f"--target={card}", "--json", *lora]) == 0
    assert time.process_time() - began < 3
    assert ("parked_expert_layers" in json.loads(capsys.readouterr().out)["settings"]) == (card != "h100")


@pytest.mark.parametrize(
    ("width", "options", "slow"),
    [
        (64, {}, False),
        (64, {"dtype": "float32"}, True),
        (20, {}, True),
        (40, {}, False),
        (40, {"quantization": "fp8"}, True),
    ],
)
def test_experts_with_no_fast_kernel_are_announced(tiny_model, caplog, width, options, slow):
    onefit.LLM(tiny_model("qwen3_moe", moe_intermediate_size=width), target="h100", **{"dtype": "bfloat16"} | options)
    assert ("Experts of this width" in caplog.text) == slow


def test_the_host_plan_counts_the_samplers_choices(tmp_path):
    def host(length):
        options = {"target": "a100-80gb", "load_format": "dummy", "dtype": "bfloat16", "lora": ATTENTION}
        model = MODELS / "granite-3.1-1b-a400m"
        return oracle.grpo_trainer(
            model, oracle.id_sum, PROMPTS, tmp_path, "auto", max_completion_length=length, **options
        ).plan.host

    assert host(1100) - host(100) > 8 * 1000 * 24 * 8 * 2  # completions, tokens, layers, choices and bytes


@pytest.mark.long
def test_the_real_granite_writes_and_learns_as_in_transformers(device, tmp_path):
    folder = snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode("The three longest rivers of Europe are")
    rows = [{"input_ids": tokenizer.encode("The Volga rises in the Valdai Hills and flows into the Caspian Sea.")}]
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", deviation=0)
    options = {"max_steps": 3, "learning_rate": 1e-3, "router_aux_loss_coef": 0.0}
    with oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **options) as ours:
        text = oracle.greedy(ours.llm, [ids])
        ours.train()
    reference = oracle.torch_model(folder, adapter)
    assert text == [oracle.torch_greedy(reference, ids)]
    args = trl.SFTConfig(tmp_path / "trl", **TRL_ON_CPU, **QUIET, **options)
    theirs = trl.SFTTrainer(reference, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    theirs.train()
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=2e-3)
    assert logged(ours, "loss")[-1] < logged(ours, "loss")[0] - 0.2
