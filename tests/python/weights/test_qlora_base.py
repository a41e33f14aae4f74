"""A QLoRA adapter is opened and merged on the base that it was trained on, which computes in the dtype asked for."""

import shutil

import oracle
import peft
import pytest
import torch
import transformers
from editing import fields_of
from oracle import assert_close, our_logprobs, torch_logprobs, torch_model
from packing import quantised, with_weights

from onefit import LLM, AutoModelForCausalLM, BitsAndBytesConfig, LoraConfig, OnefitError, PeftModel
from onefit.cli import main

(IDS,) = oracle.random_ids([30])
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture
def trainer(make_sft, tmp_path):
    lora = LoraConfig(r=4, target_modules="all-linear")
    options = {"learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
    trainer = make_sft([{"input_ids": IDS}], peft_config=lora, quantization_config=NF4, **options)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    return trainer


@pytest.fixture
def references(trainer, tiny_model, tmp_path):
    """PEFT's model on the dequantised base, and on the original one."""
    dequantised = with_weights(tiny_model(), tmp_path / "plain", quantised(tiny_model(), double=False)[1])
    return [torch_model(base, tmp_path / "adapter") for base in (dequantised, tiny_model())]


@pytest.mark.filterwarnings("error:Unexpected keyword arguments")
def test_an_adapter_is_opened_on_the_quantised_base(references, tiny_model, make_llm, tmp_path):
    as_trained, original = (torch_logprobs(model, IDS) for model in references)
    assert (as_trained - original).abs().max() > 0.05
    adapter = tmp_path / "adapter"
    references[1].save_pretrained(tmp_path / "by_peft")
    for model in (
        adapter,
        tmp_path / "out" / "checkpoint-2",
        tmp_path / "by_peft",
        PeftModel.from_pretrained(tiny_model(), adapter),
    ):
        assert_close(our_logprobs(make_llm(model), IDS), as_trained)
    for llm in (
        make_llm(adapter, quantization_config=BitsAndBytesConfig()),
        make_llm(AutoModelForCausalLM.from_pretrained(adapter, load_in_4bit=False)),
        make_llm(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), adapter)),
    ):
        assert_close(our_logprobs(llm, IDS), original)
    assert_close(torch_logprobs(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), IDS), original)


@pytest.mark.parametrize("original_base", [False, True])
def test_all_merges_take_the_same_base(original_base, trainer, references, tiny_model, tmp_path):
    expected = references[original_base].merge_and_unload().state_dict()
    trainer.save_merged(tmp_path / "0", original_base=original_base)
    adapter, flags = str(tmp_path / "adapter"), ["--original_base"] * original_base
    assert not main(["merge", "--model", adapter, "--output_dir", str(tmp_path / "1"), *flags])
    assert not main(
        ["merge", "--model", str(tiny_model()), "--adapter", adapter, "--output_dir", str(tmp_path / "2"), *flags]
    )
    for merged in "012":
        for name, weight in oracle.saved_weights(tmp_path / merged).items():
            torch.testing.assert_close(weight.float(), expected[name], atol=1e-6, rtol=2**-8)


def test_files_in_four_bits_have_no_original_and_keep_their_settings(tiny_model, make_llm, tmp_path, caplog):
    AutoModelForCausalLM.from_pretrained(tiny_model(), quantization_config=NF4).save_pretrained(tmp_path / "base")
    model = PeftModel.from_pretrained(tmp_path / "base", oracle.make_adapter(tiny_model(), tmp_path / "adapter"))
    with pytest.raises(OnefitError, match="original_base needs the 16-bit weights"):
        model.merge_and_unload(original_base=True)
    make_llm(tmp_path / "base", quantization_config=NF4 | {"bnb_4bit_quant_type": "fp4"})
    assert "is quantised already, and keeps its own bnb_4bit_quant_type." in caplog.text
    skipping = make_llm(tmp_path / "base", quantization_config=NF4 | {"llm_int8_skip_modules": ["up_proj"]})
    assert "keeps its own llm_int8_skip_modules." in caplog.text
    (ids,) = oracle.random_ids([9])
    assert oracle.our_logprobs(skipping, ids).equal(oracle.our_logprobs(make_llm(tmp_path / "base"), ids))


def test_the_compute_dtype_float32_is_honoured(tiny_model, tmp_path):
    def weight_bytes(model=None, **options):
        with LLM(model or tiny_model(), target="h100", max_model_len=64, **options) as llm:
            return oracle.planned(llm).parts["weights"]

    in_fp32, in_bf16 = (weight_bytes(quantization_config=NF4, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert in_fp32 > in_bf16 == weight_bytes(quantization_config=NF4)
    for dtype, expected in ((torch.float32, in_fp32), (None, in_fp32), (torch.bfloat16, in_bf16)):
        config = transformers.BitsAndBytesConfig(**NF4, bnb_4bit_compute_dtype=dtype)
        assert weight_bytes(quantization_config=config) == expected
        folder = shutil.copytree(tiny_model(), tmp_path / str(dtype))
        with fields_of(folder / "config.json") as fields:
            fields["quantization_config"] = config.to_dict()
        assert weight_bytes(folder, load_format="dummy") == expected
    with pytest.raises(OnefitError, match='Set bnb_4bit_compute_dtype="bfloat16"'):
        weight_bytes(quantization_config=transformers.BitsAndBytesConfig(**NF4), dtype="bfloat16")
