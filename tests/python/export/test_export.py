"""The exported files, as the gguf package and transformers read them."""

import json
import shutil
import signal
import subprocess
import sys
import tracemalloc

import gguf
import grouped_files
import numpy as np
import oracle
import pytest
import tiny
import torch
import transformers
import vocabularies
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, normalizers, processors
from tokenizers.pre_tokenizers import ByteLevel

import onefit
from onefit import OnefitError
from onefit.cli import export
from onefit.cli.inputs import ModelFlags
from onefit.export import gguf_file
from onefit.export.staging import staging_folder

Type = gguf.GGMLQuantizationType


def run(model, path, **options):
    export.run(ModelFlags(model_name_or_path=str(model)), export.ExportFlags(output=str(path), **options))
    return path


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def weights(path):
    return {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def adapter(tiny_model, tmp_path_factory):
    return oracle.make_adapter(tiny_model(), tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize(
    ("quantization", "tolerance"), [("f32", 1e-6), ("f16", 1e-3), ("bf16", 4e-3), ("q8_0", 1e-2), ("q4_0", 0.12)]
)
def test_the_weights_are_those_of_pefts_merge(quantization, tolerance, tiny_model, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "_CHUNK_VALUES", 2000)
    path = run(adapter, tmp_path / "model.gguf", quantization=quantization)
    merged = oracle.torch_model(tiny_model(), adapter).merge_and_unload().state_dict()
    names, ours = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), weights(path)
    assert len(ours) == len(merged)
    for name, theirs in merged.items():
        if "q_proj" in name or "k_proj" in name:  # Row i of a head of 16 is followed by row i + 8.
            theirs = theirs[
                [head + row + half for head in range(0, len(theirs), 16) for row in range(8) for half in (0, 8)]
            ]
        error = ours[names.get_name(name, [".weight"])] - theirs.numpy()
        assert np.linalg.norm(error) <= tolerance * theirs.norm(), name
    types = {each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors}
    assert (types["blk.1.ffn_up.weight"], types["output_norm.weight"]) == (Type[quantization.upper()], Type.F32)
    assert names_in(tmp_path) == ["model.gguf"]


def test_four_bits_spare_the_head_and_rows_that_are_not_whole_blocks(tiny_model, tmp_path):
    path = run(tiny_model(intermediate_size=100), tmp_path / "model.gguf", quantization="q4_0")
    types = {each.name: each.tensor_type for each in gguf.GGUFReader(path).tensors}
    names = ("token_embd", "output", "blk.0.ffn_up", "blk.0.ffn_down")
    assert [types[f"{name}.weight"] for name in names] == [Type.Q8_0, Type.Q8_0, Type.Q4_0, Type.F16]


def test_a_trainer_exports_its_live_weights_and_tokenizer(make_sft, tiny_model, tmp_path):
    trainer = make_sft(oracle.random_rows([8, 8]), learning_rate=1e-2, eos_token=tiny.PAD)
    trainer.train()
    trainer.export(tmp_path / "model.gguf", "gguf", "f32")
    trainer.save_model(tmp_path / "saved")
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_model(), tmp_path / "saved"))
    ours = torch.tensor(weights(tmp_path / "model.gguf")["output.weight"])
    assert ours.equal(after["lm_head.weight"]) and not ours.equal(before["lm_head.weight"])
    keys = fields(tmp_path / "model.gguf")
    assert [keys[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot")] == [tiny.PAD_ID, tiny.END_ID]
    assert keys["tokenizer.chat_template"] == tiny.CHAT_TEMPLATE


def test_new_tokens_are_exported_with_their_rows(make_sft, tiny_model, tmp_path):
    tokenizer, model = tiny.make_tokenizer(), onefit.AutoModelForCausalLM.from_pretrained(tiny_model())
    tokenizer.add_tokens([f"<new{index}>" for index in range(20)], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    lora = onefit.LoraConfig(modules_to_save=["embed_tokens", "lm_head"])
    trainer = make_sft(oracle.random_rows([8]), model, processing_class=tokenizer, peft_config=lora)
    trainer.save_model(tmp_path / "adapter")
    trainer.export(tmp_path / "live.gguf")
    for path in (tmp_path / "live.gguf", run(tmp_path / "adapter", tmp_path / "saved.gguf")):
        tokens = fields(path)["tokenizer.ggml.tokens"]
        assert tokens[-1] == "<new19>"
        assert len(tokens) == len(weights(path)["token_embd.weight"]) == fields(path)["llama.vocab_size"]


@pytest.mark.parametrize("original_base", [False, True])
def test_qlora_is_merged_into_the_base_that_is_asked_for(original_base, make_sft, tmp_path):
    nf4 = onefit.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    lora = onefit.LoraConfig(target_modules="all-linear")
    trainer = make_sft(oracle.random_rows([8, 8]), quantization_config=nf4, peft_config=lora, learning_rate=1e-2)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    trainer.save_merged(tmp_path / "merged", original_base=original_base)
    trainer.export(tmp_path / "live.gguf", "gguf", "f32", original_base=original_base)
    run(tmp_path / "adapter", tmp_path / "saved.gguf", quantization="f32", original_base=original_base)
    theirs = load_file(tmp_path / "merged/model.safetensors")["model.layers.0.mlp.up_proj.weight"].float().numpy()
    for name in ("live.gguf", "saved.gguf"):
        assert weights(tmp_path / name)["blk.0.ffn_up.weight"] == pytest.approx(theirs, abs=1e-6), name


def test_each_familys_tensors_are_as_llama_cpp_has_them(tiny_model, tmp_path):
    def both(family, **options):
        folder = tiny_model(family, **options)
        stored = {name: each.float().numpy() for name, each in load_file(folder / "model.safetensors").items()}
        return weights(run(folder, tmp_path / f"{family}.gguf", quantization="f32")), stored

    ours, stored = both("gemma2", query_pre_attn_scalar=32, dtype=torch.bfloat16)
    assert (ours["blk.0.ffn_norm.weight"] == stored["model.layers.0.pre_feedforward_layernorm.weight"] + 1).all()
    ours, stored = both("gpt2", scale_attn_by_inverse_layer_idx=False)
    assert (ours["blk.1.attn_output.weight"] == stored["transformer.h.1.attn.c_proj.weight"].T).all()
    ours, stored = both("lfm2")
    assert (ours["blk.0.shortconv.conv.weight"] == stored["model.layers.0.conv.conv.weight"][:, 0]).all()
    assert fields(tmp_path / "lfm2.gguf")["lfm2.attention.head_count_kv"] == [0, 2]
    ours, stored = both("qwen3_5", linear_value_head_dim=16)
    assert ours["blk.0.ssm_a"] == pytest.approx(-np.exp(stored["model.layers.0.linear_attn.A_log"][[0, 2, 1, 3]]))
    assert (ours["blk.0.ssm_norm.weight"] == stored["model.layers.0.linear_attn.norm.weight"]).all()
    ours, _ = both("llama3")
    theirs = oracle.torch_model(tiny_model("llama3")).model.rotary_emb.inv_freq
    assert 500000 ** -(np.arange(8) / 8) / ours["rope_freqs.weight"] == pytest.approx(theirs.numpy(), rel=1e-5)


def test_the_context_ends_at_a_window_that_llama_cpp_lacks(tiny_model, tmp_path, caplog):
    assert fields(run(tiny_model("mistral"), tmp_path / "model.gguf"))["llama.context_length"] == 8
    assert "no sliding window" in caplog.text


@pytest.mark.parametrize("name", vocabularies.BYTE_LEVEL)
def test_the_pre_tokenizer_is_named_by_its_pipeline(name, tmp_path, caplog):
    tokenizer = vocabularies.BYTE_LEVEL[name]()
    keys = fields(run(vocabularies.make_model(tmp_path / "model", tokenizer), tmp_path / "model.gguf"))
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.add_bos_token"]) == (name.split()[0], name == "llama-bpe")
    assert ("NFC" in caplog.text) == (name in ("qwen2", "qwen35"))
    assert ("only in ASCII" in caplog.text) == (name == "tekken")
    tokens, kinds = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    assert tokens[: len(tokenizer)] == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    assert len(set(tokens)) == vocabularies.SIZE
    assert [gguf.TokenType(kind).name for kind in kinds[len(tokenizer) - 2 :][:3]] == [
        "CONTROL",
        "USER_DEFINED",
        "UNUSED",
    ]


def stripping():
    tokenizer = vocabularies.BYTE_LEVEL["gpt-2"]()
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


def ending():
    tokenizer = vocabularies.BYTE_LEVEL["gpt-2"]()
    end = (tiny.END, tokenizer.eos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"$A {tiny.END}", special_tokens=[end])
    return tokenizer


def with_plain_chats():
    tokenizer = vocabularies.first_word()
    tokenizer.chat_template = "User: {{ messages[0].content }}"
    return tokenizer


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: vocabularies.with_regex(r"\w+|\W+"), "no pre-tokenizer of llama.cpp .* Split"),
        (lambda: vocabularies.byte_level(ByteLevel(add_prefix_space=True)), '"add_prefix_space": true'),
        (lambda: vocabularies.with_regex(vocabularies.QWEN2, normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: vocabularies.with_regex(vocabularies.QWEN2, ignore_merges=True), "ignore_merges=True"),
        (lambda: vocabularies.first_word(dropped_merges=1), "does not merge"),
        (with_plain_chats, "first word"),
        (stripping, "<mask> has lstrip"),
        (ending, "may add its bos_token"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(make, cause, tmp_path):
    with pytest.raises(OnefitError, match=cause):
        run(vocabularies.make_model(tmp_path / "model", make()), tmp_path / "model.gguf")
    assert names_in(tmp_path) == ["model"]


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("opt", {}, "family opt"),
        ("gpt2", {}, "scale_attn_by_inverse_layer_idx"),
        ("gemma2", {}, "query_pre_attn_scalar=24"),
        ("gemma2", {"query_pre_attn_scalar": 32, "tie_word_embeddings": False}, "lm_head.weight"),
        ("gemma3", {}, "layer_types"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers=1"),
        ("olmo2", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("olmo3", {}, "rope_theta=100"),
        ("smollm3", {}, "no_rope_layers"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"eos_token_id": [1, 2, 3]}, "eos_token_id"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5", {}, "linear_value_head_dim=24"),
        ("qwen3_5", {"layers": 3, "layer_types": ["linear_attention", *["full_attention"] * 2]}, "layer_types"),
        ("lfm2", {"rope_parameters": YARN}, "rope_type='yarn'"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16}}, "beta_fast=16"),
    ],
)
def test_a_model_that_would_differ_is_refused(family, options, cause, tiny_model, tmp_path):
    with pytest.raises(OnefitError, match=cause):
        run(tiny_model(family, **options), tmp_path / "model.gguf")
    assert names_in(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out", {"format": "safetensors", "quantization": "awq"}, "'awq' is not built"),
        ("model.gguf", {"quantization": "q4_k_m"}, "which has: bf16"),
        ("model.safetensors", {}, "ends in .gguf"),
        ("model.gguf", {"original_base": True}, "has none"),
    ],
)
def test_wrong_options_are_refused(name, options, cause, tiny_model, tmp_path):
    with pytest.raises(OnefitError, match=cause):
        run(tiny_model(), tmp_path / name, **options)


@pytest.mark.parametrize(("value", "cause"), [(1e5, "too large for f16"), (float("nan"), "not finite")])
def test_a_failure_midway_leaves_the_earlier_file(value, cause, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    save_file(tensors, folder / "model.safetensors")
    (path := tmp_path / "model.gguf").write_text("earlier")
    with pytest.raises(OnefitError, match=f"blk.1.ffn_up.weight .* {cause}"):
        run(folder, path, quantization="f16")
    assert (path.read_text(), names_in(tmp_path)) == ("earlier", ["model", "model.gguf"])


KILLED = """
import os, signal, sys
from onefit.cli import main
from onefit.export import gguf_file

encode = gguf_file._encode
gguf_file._encode = lambda name, *rest: os.kill(os.getpid(), signal.SIGKILL) if "blk.1" in name else encode(name, *rest)
main(sys.argv[1:])
"""


def test_a_killed_export_leaves_the_earlier_file(adapter, tmp_path):
    (path := tmp_path / "model.gguf").write_text("earlier")
    killed = subprocess.run([sys.executable, "-c", KILLED, "export", "--model", adapter, "--output", path])
    assert killed.returncode == -signal.SIGKILL
    assert (path.read_text(), list(tmp_path.rglob("*.gguf"))) == ("earlier", [path])
    assert len(weights(run(adapter, path))) == 21
    assert names_in(tmp_path) == ["model.gguf"]


def test_two_exports_do_not_share_a_path(tiny_model, tmp_path):
    with staging_folder(tmp_path / "model.gguf") as first:
        with pytest.raises(OnefitError, match="another export"):
            run(tiny_model(), tmp_path / "model.gguf")
        assert first.exists()


def test_no_tensor_is_held_whole(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_file, "_CHUNK_VALUES", 2**14)
    folder = tiny_model(layers=1, intermediate_size=2**14, num_attention_heads=32)  # Each of its MLP's takes 4 MiB.
    file = gguf_file.GgufFile(folder, tiny.make_tokenizer(), "q8_0")
    tracemalloc.start()
    file.write(folder, tmp_path / "model.gguf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**21


@pytest.mark.parametrize("files", ["awq", "gptq", "w4a16"])
def test_quantised_files_are_exported_with_or_without_an_adapter(files, tiny_model, tmp_path):
    packed, plain = grouped_files.folders(tiny_model(), tmp_path, grouped_files.Scheme(files))
    adapter = oracle.make_adapter(plain, tmp_path / "adapter")
    for adapted in ({}, {"adapter": str(adapter)}):
        for folder in (packed, plain):
            flags = export.ExportFlags(output=f"{folder}.gguf", quantization="f32")
            export.run(ModelFlags(model_name_or_path=str(folder), **adapted), flags)
        ours, expected = weights(f"{packed}.gguf"), weights(f"{plain}.gguf")
        assert ours.keys() == expected.keys()
        for name, values in expected.items():  # A dequantised model has 16 bits.
            np.testing.assert_allclose(ours[name], values, rtol=2**-8, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("options", [["--output=model.gguf"], ["--output=nf4", "--format=safetensors"]])
def test_the_command_prints_one_line(options, tiny_model, tmp_path):
    """Phi-3's LongRoPE has no `factor`, of which transformers would warn."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1] * 8, "long_factor": [2] * 8}
    rope["partial_rotary_factor"] = 1.0
    folder = tiny_model("phi3", rope_parameters=rope, sliding_window=None)
    command = [sys.executable, "-m", "onefit", "export", "--model", folder, *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).splitlines() == [f"onefit: Exported to {options[0].removeprefix('--output=')}."]


def test_fp8_is_refused_where_no_other_program_would_read_it(tiny_model, tmp_path):
    with pytest.raises(OnefitError, match="Conv1D"):
        run(tiny_model("gpt2"), tmp_path / "fp8", format="safetensors", quantization="fp8")
    with pytest.raises(OnefitError, match="Only Qwen's are written in FP8"):
        run(tiny_model("gpt_oss"), tmp_path / "fp8", format="safetensors", quantization="fp8")


def test_transformers_loads_the_nf4_folder(tiny_model, adapter, tmp_path):
    import bitsandbytes.functional as bnb

    folder = run(adapter, tmp_path / "nf4", format="safetensors")
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["bnb_4bit_quant_type"] == "nf4"
    ours = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu").model.layers[0].mlp.up_proj.weight
    )
    theirs = oracle.torch_model(tiny_model(), adapter).merge_and_unload().model.layers[0].mlp.up_proj.weight
    assert (bnb.dequantize_4bit(ours.data, ours.quant_state) - theirs).norm() < 0.11 * theirs.norm()
    assert onefit.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT_TEMPLATE
    assert names_in(tmp_path) == ["nf4"]
    with pytest.raises(OnefitError, match="must stay as it is"):
        run(adapter, tiny_model(), format="safetensors")
