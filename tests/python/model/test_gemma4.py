"""What passes between Gemma 4's layers beside the stream: shared keys and values, and per-layer inputs."""

import oracle
import pytest
import torch
from oracle import KEEP_GRADIENT, assert_close, assert_same_gradients, planned, saved_weights
from packing import with_weights
from paths import MODELS

import onefit

(IDS,) = oracle.random_ids([50])


@pytest.mark.parametrize(
    "targets", [["k_proj"], ["per_layer_model_projection"], ["layers.3.per_layer_input_gate"]], ids=lambda each: each[0]
)
@pytest.mark.parametrize("tight", [False, True], ids=["kept", "recomputed"])
def test_a_gradient_that_comes_only_by_a_side_path(tiny_model, device, tmp_path, monkeypatch, targets, tight):
    monkeypatch.setenv("ONEFIT_PARK_ON_CPU", "1")
    folder = tiny_model("gemma4", intermediate_size=512)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", targets)
    rows = oracle.random_rows([500, 30])

    def make_trainer(**options):
        return oracle.sft_trainer(oracle.our_model(folder, adapter), rows, tmp_path, device, **KEEP_GRADIENT, **options)

    with make_trainer(memory_budget=planned(make_trainer()).minimum if tight else None) as trainer:
        trainer.train()
        oracle.assert_exact(trainer)
        if tight and targets != ["layers.3.per_layer_input_gate"]:
            assert trainer.plan.settings["parked_embedding"] == 1
            assert trainer.plan.settings["parked_layer_inputs"] > 0
            assert trainer.plan.settings["recomputed_layers"] == 4
            assert trainer.plan.settings["mlp_tile_rows"] > 0
    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


@pytest.mark.parametrize("chunk", [16, 256])
def test_prefill_that_leaves_rows_out_of_the_sharing_layers_samples_the_same(tiny_model, make_llm, tmp_path, chunk):
    folder = tiny_model("gemma4")
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    llm = make_llm(folder, max_num_batched_tokens=chunk, enable_lora=True)
    prompts = oracle.random_ids([70, 2, 17, 1, 40])
    requests = [onefit.LoRARequest("own", 1, str(adapter)) if index % 2 == 0 else None for index in range(len(prompts))]
    params = onefit.SamplingParams(n=2, seed=0, max_tokens=6, ignore_eos=True, logprobs=0)
    outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    references = oracle.torch_model(folder, adapter), oracle.torch_model(folder)
    for index, output in enumerate(outputs):
        for completion in output.outputs:
            expected = oracle.torch_logprobs(references[index % 2], output.prompt_token_ids + completion.token_ids)
            assert_close(oracle.drawn_logprobs(completion), expected[-6:])


@pytest.mark.parametrize("family", ["gemma2", "gemma4", "gemma4_moe"])
def test_a_batch_whose_norms_also_compute_the_next(tiny_model, device, tmp_path, family):
    folder = tiny_model(family)
    adapter = oracle.make_adapter(folder, tmp_path / "adapter", ["q_proj", "o_proj"])
    with oracle.engine(oracle.our_model(folder, adapter), device) as llm:
        outputs = oracle.generate(llm, oracle.random_ids(range(3, 15)), max_tokens=5, ignore_eos=True, logprobs=0)
    oracle.assert_decoded_as_by(oracle.torch_model(folder, adapter), outputs)


def test_the_scales_that_keep_fp16_in_range_change_no_result(tiny_model, tmp_path):
    folder = tiny_model("gemma4", dtype=torch.float16)
    rows = oracle.random_rows([40, 9])
    adapter = oracle.make_adapter(folder, tmp_path / "adapter")
    model = oracle.our_model(folder, adapter)
    with oracle.sft_trainer(model, rows, tmp_path, "cpu", dtype="float16", **KEEP_GRADIENT) as trainer:
        trainer.train()
    reference = oracle.torch_model(folder, adapter)
    oracle.torch_loss(reference, rows).backward()
    assert_same_gradients(oracle.our_gradients(tmp_path), oracle.torch_gradients(reference))


def test_unused_projections_of_sharing_layers_are_kept_by_a_merge(tiny_model, make_sft, tmp_path):
    own = saved_weights(tiny_model("gemma4"))
    unused = {
        f"model.layers.2.self_attn.{name}.weight": own[f"model.layers.0.self_attn.{name}.weight"] + 1
        for name in ("k_proj", "v_proj", "k_norm")
    }
    folder = with_weights(tiny_model("gemma4"), tmp_path / "model", own | unused)
    trainer = make_sft([{"input_ids": IDS}], folder, peft_config=onefit.LoraConfig(), max_model_len=64)
    assert_close(oracle.our_logprobs(trainer.llm, IDS), oracle.torch_logprobs(oracle.torch_model(folder), IDS))
    trainer.save_merged(tmp_path / "merged")
    assert_close(saved_weights(tmp_path / "merged"), own | unused, 0)


def test_layer_scalar_is_no_parameter(tiny_model):
    ours = onefit.AutoModelForCausalLM.from_pretrained(tiny_model("gemma4"))
    assert ours.num_parameters() == oracle.torch_model(tiny_model("gemma4")).num_parameters()


def test_the_table_of_e4b_stays_on_the_host_of_a_small_card():
    def plan_in(budget):
        options = {"target": "rtx4090", "memory_budget": budget, "max_length": 1024, "load_format": "dummy"}
        rows = [{"input_ids": list(range(1024))}]
        lora = onefit.LoraConfig(target_modules="all-linear")
        trainer = onefit.SFTTrainer(
            MODELS / "gemma-4-e4b", onefit.SFTConfig(**options), train_dataset=rows, peft_config=lora
        )
        return planned(trainer).parts["weights"]

    assert plan_in("22GiB") - plan_in("12GiB") == 262144 * 42 * 256 * 2
