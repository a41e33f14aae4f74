#!/usr/bin/env bash
# Checks that an installed package trains and generates, in a new environment that has no PyTorch, and that a separate
# CMake project builds against it.
#   tests/install.sh without-nvcc [WHAT]
#   tests/install.sh with-nvcc [WHAT]
# WHAT is anything that pip takes, with absolute paths: a wheel, an sdist, git+file://... Default: this folder.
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
from importlib.resources import files

from onefit import SamplingParams, SFTConfig, SFTTrainer

assert importlib.util.find_spec("torch") is None, "a dependency brought PyTorch"
assert all((files("onefit") / name).is_file() for name in ("py.typed", "_core.pyi")), "the types are missing"
row = list(range(10, 18))
args = SFTConfig("out", load_format="dummy", dtype="float32", learning_rate=0.05, max_steps=100, logging_steps=50)
with SFTTrainer(sys.argv[1], args, train_dataset=[{"input_ids": row}]) as trainer:
    trainer.train()
    [answer] = trainer.llm.generate(row[:2], SamplingParams(temperature=0, max_tokens=6))
assert answer.outputs[0].token_ids == row[2:], answer
assert "<svg" in open("out/report.html").read()
args.device, args.max_steps = ["cpu:0", "cpu:1"], 1
if (files("onefit") / "lib" / "libonefit_gloo.so").is_file():
    with SFTTrainer(sys.argv[1], args, train_dataset=[{"input_ids": row}] * 2) as trainer:
        trainer.train()
PYTHON

packages=$(venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
venv/bin/pip install --quiet cmake
venv/bin/cmake -S "$root/examples/cpp" -B example -DCMAKE_PREFIX_PATH="$packages" > /dev/null
venv/bin/cmake --build example
example/train_and_generate "$root/models/qwen2-tiny" cpu | grep 'After training.* with 104 105 106 107'
echo "pip install of ${2:-the folder} works $mode."
