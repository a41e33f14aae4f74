#!/usr/bin/env bash
# Checks that `pip install .` gives a package that trains and generates, in a new environment that has no PyTorch.
#   tests/install.sh without-nvcc
#   tests/install.sh with-nvcc [WHEEL]   The short form installs a wheel, by its absolute path, and builds nothing.
set -euo pipefail
mode=${1:?give with-nvcc or without-nvcc}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv venv
if [ "$mode" = without-nvcc ]; then
  # CMake asks CUDACXX first, so this hides an installed toolkit.
  export CUDACXX=$work/no-nvcc
fi
venv/bin/pip install --quiet "${2:-$root}"

plugin=$(find venv -name 'libonefit_cuda.so')
if [ "$mode" = with-nvcc ] && [ -z "$plugin" ]; then
  echo "The CUDA plug-in was not built. Is nvcc on PATH?" >&2
  exit 1
elif [ "$mode" = without-nvcc ] && [ -n "$plugin" ]; then
  echo "The CUDA plug-in was built with nvcc hidden." >&2
  exit 1
fi

venv/bin/onefit devices
venv/bin/python - "$root/models/qwen2-tiny" <<'PYTHON'
import importlib.util
import sys

from onefit import SamplingParams, SFTConfig, SFTTrainer

assert importlib.util.find_spec("torch") is None, "a dependency brought PyTorch"
row = list(range(10, 18))
args = SFTConfig("out", load_format="dummy", dtype="float32", learning_rate=0.05, max_steps=100, logging_steps=50)
with SFTTrainer(sys.argv[1], args, train_dataset=[{"input_ids": row}]) as trainer:
    trainer.train()
    [answer] = trainer.llm.generate(row[:2], SamplingParams(temperature=0, max_tokens=6))
assert answer.outputs[0].token_ids == row[2:], answer
PYTHON
echo "pip install works $mode."
