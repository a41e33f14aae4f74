"""Exported folders of NF4 and FP8 safetensors, as transformers reads them."""

import json
import subprocess
import sys

import oracle
import pytest
import tiny
import torch
import transformers
import vision
from oracle import saved_weights
from packing import with_weights
from sweep import NF4

import onefit
from onefit.cli import export
from onefit.cli.inputs import ModelFlags

(IDS,) = oracle.random_ids([40])
CONFIGS = {"nf4": NF4, "fp8": {"quant_method": "fp8"}}
REFUSED = {"nf4": set(tiny.MIXTURES), "fp8": {"gpt2", *tiny.MIXTURES} - {"qwen3_moe", "qwen3_5_moe"}}
QUICK = ("llama3", "gpt2", "qwen3_5_moe", "gemma3")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def exported(model, path, quantization):
    flags = export.ExportFlags(output=str(path), format="safetensors", quantization=quantization)
    export.run(ModelFlags(model_name_or_path=str(model)), flags)
    return path


def cases(families):
    return [
        pytest.param(family, quantization, marks=() if family in QUICK else pytest.mark.long)
        for family in families
        for quantization in CONFIGS
        if family not in REFUSED[quantization]
    ]


def assert_reads_as_the_original(auto, folder, original, make_llm):
    """Every tensor has its place, and a quantised one is within its rounding."""
    model, report = auto.from_pretrained(folder, device_map="cpu", output_loading_info=True)
    assert not any(report.values()), report
    plain = auto.from_pretrained(original)
    theirs, exact = (oracle.torch_logprobs(each, IDS) for each in (model, plain))
    ours = oracle.our_logprobs(make_llm(folder), IDS)
    assert 0 < (ours - exact).abs().mean() < 0.5
    assert (theirs - exact).abs().mean() < 3 * (ours - exact).abs().mean()  # In FP8 it rounds activations too.
    return model, plain


@pytest.mark.parametrize(("family", "quantization"), cases(tiny.FAMILIES))
def test_transformers_reads_each_family(tiny_model, make_llm, tmp_path, family, quantization):
    original = tiny_model(family, calm=True, **tiny.with_every_expert(family))
    folder = exported(original, tmp_path / "out", quantization)
    assert_reads_as_the_original(transformers.AutoModelForCausalLM, folder, original, make_llm)
    if family not in tiny.MIXTURES:
        loaded = onefit.AutoModelForCausalLM.from_pretrained(original, quantization_config=CONFIGS[quantization])
        loaded.save_pretrained(tmp_path / "loaded")
        torch.testing.assert_close(saved_weights(folder), saved_weights(tmp_path / "loaded"), rtol=0, atol=0)
        assert {path.name for path in folder.iterdir()} == {path.name for path in (tmp_path / "loaded").iterdir()}


@pytest.mark.parametrize(("family", "quantization"), cases(vision.FAMILIES))
def test_a_tower_stays_as_it_is(make_llm, tmp_path, family, quantization):
    original = vision.make_model(tmp_path / "model", family)
    folder = exported(original, tmp_path / "out", quantization)
    model, plain = assert_reads_as_the_original(transformers.AutoModelForImageTextToText, folder, original, make_llm)
    for name, weight in plain.state_dict().items():
        if vision.TOWER.search(name) or vision.PROJECTOR.search(name):
            assert model.state_dict()[name].equal(weight), name
    assert (folder / "preprocessor_config.json").exists()


@pytest.mark.parametrize(
    ("family", "quantization"),
    [(family, name) for family in tiny.MIXTURES for name in CONFIGS if family in REFUSED[name]],
)
def test_experts_that_transformers_would_not_read_are_refused(tiny_model, tmp_path, family, quantization):
    model = onefit.AutoModelForCausalLM.from_pretrained(tiny_model(family), quantization_config=CONFIGS[quantization])
    refusal = f"(?i)experts are not written in .*{quantization}.*GGUF"
    with pytest.raises(onefit.OnefitError, match=refusal):
        export.export(model, None, lambda _: pytest.fail("It merged."), tmp_path / "out", "safetensors", quantization)
    assert not list(tmp_path.iterdir())
    with pytest.raises(onefit.OnefitError, match=refusal):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("family", tiny.MIXTURES)
def test_transformers_has_no_experts_in_four_bits(tiny_model, family):
    """Once it has, they can be written."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    load = transformers.AutoModelForCausalLM.from_pretrained
    weights = load(tiny_model(family), quantization_config=config, device_map="cpu").state_dict()
    assert torch.uint8 in {weight.dtype for weight in weights.values()}
    assert {weight.dtype for name, weight in weights.items() if ".experts." in name} == {torch.float32}


def test_fp8_names_what_it_leaves_dense_as_vllm_looks_it_up(tiny_model, tmp_path):
    config = json.loads((exported(tiny_model("qwen3_moe"), tmp_path, "fp8") / "config.json").read_text())
    routers = {f"model.layers.{layer}.mlp.gate" for layer in range(2)}
    assert set(config["quantization_config"]["ignore"]) == {"lm_head", *routers}


PEAK = """
import sys
from pathlib import Path
from onefit import _core

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

source = _core.ModelOptions()
source.folder, source.quantization = sys.argv[1], _core.QuantizationOptions()
before = peak()
_core.save_quantized(source, sys.argv[2], lambda draft: None)
print(peak() - before)
"""


@pytest.mark.long
def test_one_matrix_is_held_at_a_time(tiny_model, tmp_path):
    original = tiny_model(layers=48, hidden_size=256, intermediate_size=4096, dtype=torch.bfloat16)
    grown = int(subprocess.check_output([sys.executable, "-c", PEAK, original, tmp_path]))
    assert grown < (tmp_path / "model.safetensors").stat().st_size / 2


def test_a_failure_midway_leaves_the_earlier_folder(tiny_model, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    folder = with_weights(tiny_model(), tmp_path / "out", saved_weights(tiny_model()))
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("shutil.copytree", fail)
    with pytest.raises(onefit.OnefitError, match="No space left"):
        exported(tiny_model(), folder, "fp8")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert list(tmp_path.iterdir()) == [folder]


KILLED = """
import os, shutil, signal, sys
from onefit.cli import main

shutil.copytree = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


def test_a_killed_export_leaves_no_model(tiny_model, tmp_path):
    options = ["--model", tiny_model(), "--format=safetensors", "--output", folder := tmp_path / "out"]
    assert subprocess.run([sys.executable, "-c", KILLED, "export", *options]).returncode < 0
    assert all(path.name.startswith(".") for path in folder.iterdir())
    assert not list(exported(tiny_model(), folder, "nf4").glob(".*"))
    assert list(tmp_path.iterdir()) == [folder]
