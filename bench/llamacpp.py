"""Generation on the CPU with llama.cpp. Needs its `llama-bench` on PATH, and the package `gguf`."""

import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from timing import Figures
from workloads import Generate


def write_model(work: Generate, path: Path) -> None:
    """Random bf16 weights of a Llama whose head is tied to its embedding."""
    config = json.loads((work.folder / "config.json").read_text())
    hidden, kv, inner = work.shape.hidden, work.shape.kv, config["intermediate_size"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(work.shape.layers)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    def add_matrix(name: str, *shape: int) -> None:
        values = np.random.default_rng(0).standard_normal(shape, np.float32) / 50
        bf16 = gguf.GGMLQuantizationType.BF16
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, bf16), raw_dtype=bf16)

    add_matrix("token_embd", config["vocab_size"], hidden)
    writer.add_tensor("output_norm.weight", np.ones(hidden, np.float32))
    rows = {"attn_q": hidden, "attn_k": kv, "attn_v": kv, "attn_output": hidden, "ffn_gate": inner, "ffn_up": inner}
    for layer in range(work.shape.layers):
        for name, count in rows.items():
            add_matrix(f"blk.{layer}.{name}", count, hidden)
        add_matrix(f"blk.{layer}.ffn_down", hidden, inner)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def measure(work: Generate) -> Figures:
    """The faster of its two attention kernels, on every core. It samples nothing, which favours it."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "model.gguf"
        write_model(work, model)
        command = ["llama-bench", "--model", str(model), "--threads", str(len(os.sched_getaffinity(0)))]
        test = ["-p", "0", "-n", "0", "-pg", f"{work.prompt},{work.length}", "--flash-attn", "0,1", "--output", "json"]
        runs = json.loads(subprocess.run([*command, *test], check=True, stdout=subprocess.PIPE).stdout)
    return {"result": work.length * 1e9 / min(statistics.median(run["samples_ns"]) for run in runs)}
