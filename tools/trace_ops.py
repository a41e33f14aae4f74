"""Writes the ops that the planner's dry runs issue, a file for each shape, kind of weights, phase and card.

A change that leaves the traces equal has not changed the GPU's work, and that shows with no GPU:

    python tools/trace_ops.py before; make build; python tools/trace_ops.py after; diff -r before after
"""

import argparse
import fnmatch
import itertools
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

import onefit

MODELS = Path(__file__).parents[1] / "models"
CARDS = ("h100", "a100-80gb", "t4")
WEIGHTS = ("lora", "full", "nf4")
PHASES = ("sft", "grpo", "decode")
LAYERS = 6  # Gemma 3's sixth is its first with no window.


def shortened(shape: str, scratch: Path) -> Path:
    config = json.loads((MODELS / shape / "config.json").read_text())
    config["n_layer" if "n_layer" in config else "num_hidden_layers"] = LAYERS
    config.pop("quantization_config", None)
    (scratch / "config.json").write_text(json.dumps(config))
    return scratch


def plan(folder: Path, weights: str, phase: str, card: str) -> None:
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    model = onefit.AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4 if weights == "nf4" else None)
    if weights != "full":
        model = onefit.get_peft_model(model, onefit.LoraConfig(r=16, lora_dropout=0.1, target_modules="all-linear"))
    rows = [list(range(length)) for length in (900, 300, 40, 2)]
    training: dict[str, Any] = {"target": card, "output_dir": folder / "out"}
    if phase == "sft":
        onefit.SFTTrainer(model, train_dataset=[{"input_ids": row} for row in rows], **training)
    elif phase == "grpo":
        training |= {"train_dataset": [{"prompt": row} for row in rows], "max_completion_length": 64, "beta": 0.1}
        onefit.GRPOTrainer(model, lambda completions, **_: [0.0] * len(completions), **training)
    else:
        for sequences in (1, 64):
            onefit.LLM(model, target=card, max_model_len=1024, max_num_seqs=sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pattern", nargs="?", default="*", help="of the names, as in 'qwen3-4b.nf4.*.t4'")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    logging.disable(logging.WARNING)
    shapes = sorted(path.parent.name for path in MODELS.glob("*/config.json"))
    for shape, *job in itertools.product(shapes, WEIGHTS, PHASES, CARDS):
        trace = arguments.folder / ".".join([shape, *job])
        if not fnmatch.fnmatch(trace.name, arguments.pattern):
            continue
        trace.write_text("")
        os.environ["ONEFIT_OP_TRACE"] = str(trace)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                plan(shortened(shape, Path(scratch)), *job)
            except onefit.DoesNotFit:
                print(f"{trace.name} does not fit, so its trace is of the search for remedies.")


if __name__ == "__main__":
    main()
