"""Multimodal checkpoints: the text model is run, and a save passes the rest on."""

import json
import re
import shutil

import gguf
import oracle
import peft
import pytest
import tiny
import torch
import transformers
from oracle import assert_close, our_logprobs, saved_weights, torch_logprobs
from packing import quantised, with_weights
from sweep import NF4

import onefit

(IDS,) = oracle.random_ids([40])
ROWS = [{"input_ids": IDS}]
# With the family of the text model.
WRAPPERS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_large",
    "mistral3": "ministral3",
    "qwen3_5": "qwen3_5",
}


@pytest.fixture
def wrapper(tiny_model, tmp_path):
    def make(model_type="gemma3", **options):
        options |= {"model_type": "gemma4_unified_text"} if model_type == "gemma4_unified" else {}
        text = tiny_model(WRAPPERS[model_type], **options)
        return tiny.make_wrapper(tmp_path / "whole", text, model_type)

    return make


def opened(folder):
    """It must have every tensor that transformers looks for."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def outside_text_model(folder):
    return {
        name: value for name, value in saved_weights(folder).items() if not re.search("language_model|lm_head", name)
    }


@pytest.mark.parametrize("model_type", WRAPPERS)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_an_adapter_and_its_merge_open_as_the_wrapper_did(model_type, wrapper, make_sft, tmp_path):
    folder = wrapper(model_type)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    lora = onefit.LoraConfig(target_modules="all-linear")
    trainer = make_sft(ROWS, folder, peft_config=lora, learning_rate=1e-2, max_model_len=64)
    before = our_logprobs(trainer.llm, IDS)
    assert_close(before, torch_logprobs(opened(folder), IDS))
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    trainer.save_merged(merged := tmp_path / "merged")

    after = our_logprobs(trainer.llm, IDS)
    assert (after - before).abs().max() > 0.05
    assert_close(after, torch_logprobs(peft.PeftModel.from_pretrained(opened(folder), tmp_path / "adapter"), IDS))
    assert_close(after, torch_logprobs(opened(merged), IDS))
    assert all(
        name.startswith("base_model.model.model.language_model.") for name in saved_weights(tmp_path / "adapter")
    )
    assert saved_weights(merged).keys() == saved_weights(folder).keys()
    assert outside_text_model(folder)
    assert_close(outside_text_model(merged), outside_text_model(folder), 0)
    assert (merged / "preprocessor_config.json").read_text() == '{"do_resize": true}'


def test_a_wrapped_mistral_has_its_window_in_every_layer(tiny_model, make_llm, tmp_path):
    folder = tiny.make_wrapper(tmp_path / "whole", tiny_model("mistral", sliding_window=5), "mistral3")
    theirs = torch_logprobs(opened(folder), IDS)
    assert_close(our_logprobs(make_llm(folder), IDS), theirs)

    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["layer_types"] = ["full_attention", "sliding_attention"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_close(torch_logprobs(opened(folder), IDS), theirs, 0)
    with pytest.raises(onefit.OnefitError, match="layer_types"):
        make_llm(folder)


def test_a_processor_gets_the_template_of_the_training(wrapper, make_sft, tmp_path):
    folder, tokenizer = wrapper(), tiny.make_tokenizer()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tokenizer.chat_template}))
    tokenizer.chat_template += "changed"
    trainer = make_sft(ROWS, folder, processing_class=tokenizer, peft_config=onefit.LoraConfig(), max_model_len=64)
    trainer.save_model(tmp_path / "adapter")
    trainer.save_merged(tmp_path / "merged")
    trainer.export(tmp_path / "nf4", "safetensors")
    onefit.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "later"
    )
    for name in ("merged", "nf4", "later"):
        settings, _ = transformers.ProcessorMixin.get_processor_dict(tmp_path / name)
        assert settings["chat_template"] == tokenizer.chat_template, name


def test_modules_to_save_leaves_out_the_towers_modules_of_that_name(wrapper, make_sft, make_llm, tmp_path):
    folder = wrapper("qwen3_5")
    lora = onefit.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm", "mlp", "lm_head"])
    trainer = make_sft(ROWS, folder, peft_config=lora, learning_rate=1e-2, max_model_len=64)
    trainer.train()
    trainer.save_model(adapter := tmp_path / "adapter")
    trained = our_logprobs(trainer.llm, IDS)
    assert_close(trained, torch_logprobs(peft.PeftModel.from_pretrained(opened(folder), adapter), IDS))
    assert_close(trained, our_logprobs(make_llm(adapter), IDS))


def test_quantised_projections_of_sharing_layers_do_not_cost_a_merge_its_towers(wrapper, make_sft, tmp_path):
    whole = wrapper("gemma4")
    unused = {"model.language_model.layers.2.self_attn.k_proj.weight": torch.randn(32, 64)}
    dense = with_weights(whole, tmp_path / "dense", saved_weights(whole) | unused)
    stored, _ = quantised(dense, wanted=lambda name, _: re.search(r"language_model.*\.[qkv]_proj", name))
    folder = with_weights(whole, tmp_path / "nf4", stored)
    make_sft(ROWS, folder, peft_config=onefit.LoraConfig(), max_model_len=64).save_merged(merged := tmp_path / "merged")
    assert saved_weights(merged).keys() == saved_weights(whole).keys()
    assert_close(outside_text_model(merged), outside_text_model(whole), 0)
    assert opened(merged).config.model_type == "gemma4"


def test_full_training_keeps_towers_and_a_drafting_head_though_their_folder_goes(wrapper, make_sft, tmp_path):
    whole = wrapper()
    head = {"mtp.fc.weight": torch.randn(1100, 2000).bfloat16(), "mtp.scale": torch.tensor(3.0)}
    folder = with_weights(whole, tmp_path / "drafting", saved_weights(whole) | head)
    kept = {name: value.clone() for name, value in outside_text_model(folder).items()}
    trainer = make_sft(ROWS, folder, max_model_len=64)
    trainer.train()
    shutil.rmtree(folder)
    trainer.save_model(tmp_path / "trained")
    assert_close(outside_text_model(tmp_path / "trained"), kept, 0)
    assert_close(our_logprobs(trainer.llm, IDS), torch_logprobs(opened(tmp_path / "trained"), IDS))


def test_a_four_bit_save_tells_transformers_that_the_towers_are_dense(wrapper, tmp_path):
    folder = wrapper()
    onefit.AutoModelForCausalLM.from_pretrained(folder, quantization_config=NF4).save_pretrained(tmp_path / "nf4")
    model = opened(tmp_path / "nf4")
    four_bit = [name for name, module in model.named_modules() if type(module).__name__ == "Linear4bit"]
    assert len(four_bit) == 14
    assert all("language_model" in name for name in four_bit)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_merge_dequantises_a_quantised_tower(wrapper, make_sft, devices, tmp_path, shards):
    whole = wrapper()
    stored, values = quantised(whole, wanted=lambda name, weight: "vision" in name and name.endswith("_proj.weight"))
    folder = with_weights(whole, tmp_path / "nf4", stored)
    placement = {"device": devices(shards), "tensor_parallel_size": shards}
    trainer = make_sft(ROWS, folder, peft_config=onefit.LoraConfig(), max_model_len=64, **placement)
    trainer.save_merged(merged := tmp_path / "merged")
    towers = outside_text_model(merged)
    assert towers.keys() == outside_text_model(whole).keys() != outside_text_model(folder).keys()
    assert_close(towers, {name: values[name] for name in towers}, 1e-6)
    assert_close(our_logprobs(trainer.llm, IDS), torch_logprobs(opened(merged), IDS))
    assert all(usage["peak"] <= trainer.plan.devices[name].arena for name, usage in trainer.memory().items())


def test_a_tower_that_cannot_be_passed_on_refuses_full_training_at_the_start(wrapper, make_sft, tmp_path):
    whole = wrapper()
    odd = {"vision_tower.odd": torch.zeros(2, dtype=torch.complex64)}
    folder = with_weights(whole, tmp_path / "odd", saved_weights(whole) | odd)
    make_sft(ROWS, folder, peft_config=onefit.LoraConfig(), max_model_len=64)
    with pytest.raises(onefit.OnefitError, match=r"vision_tower\.odd is in a form that is not read"):
        make_sft(ROWS, folder, max_model_len=64)


def test_gguf_holds_the_text_model(wrapper, make_sft, tmp_path):
    options = {"query_pre_attn_scalar": 32, "sliding_window_pattern": 6}
    make_sft(ROWS, wrapper(**options)).export(tmp_path / "model.gguf", format="gguf", quantization="f32")
    assert len(gguf.GGUFReader(tmp_path / "model.gguf").tensors) == 2 + 2 * 13
