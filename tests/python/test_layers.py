"""Each layer includes only those above it in docs/architecture.md, and back ends see no further than `ops`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = re.findall(r"^\| `src/(\w+)`", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE)


def includes(folder):
    for path in (ROOT / folder).rglob("*.*"):
        for layer in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE):
            yield str(path.relative_to(ROOT)), layer


def test_the_manual_lists_every_layer():
    assert sorted(LAYERS) == sorted(path.name for path in (ROOT / "src").iterdir())


def test_no_layer_includes_one_below_it():
    for index, own in enumerate(LAYERS):
        hidden = set() if own in ("backends", "planner", "engine") else {"backends"}
        allowed = {"onefit", *LAYERS[: index + 1]} - hidden
        assert [each for each in includes(f"src/{own}") if each[1] not in allowed] == []


def test_users_of_the_engine_see_only_its_public_headers():
    for folder in ("include", "bindings", "programs", "examples/cpp"):
        assert {layer for _, layer in includes(folder)} == {"onefit"}


def naming(pattern):
    paths = (path for path in (ROOT / "src").rglob("*.*") if re.search(pattern, path.read_text(), re.IGNORECASE))
    return {str(path.relative_to(ROOT / "src")) for path in paths}


def test_a_weight_format_is_known_only_to_weights_and_to_its_ops_and_kernels():
    lists = {"ops/ops.h", "backends/cpu/kernels.h", "backends/cuda/kernels.h"}
    fused_linear = {"ops/gemm.h", "ops/gemm.cpp", "ops/kernel_selection.cpp", "backends/cpu/fused_linear.cpp"}
    own = r"weights/|.*/(bnb4|codebooks)|ops/expert|backends/cuda/(moe|quant)/"
    others = {path for path in naming("bitsandbytes|bnb|nf4") if not re.match(own, path)}
    assert others - {"backends/cuda/gemm/fused_linear.cu"} <= lists | fused_linear


def test_a_kind_of_sublayer_is_known_only_to_the_list_and_to_families():
    kinds = re.search(r"SublayerKind = std::variant<(.*?)>", (ROOT / "src/model/sublayer.h").read_text())[1].split(", ")
    users = naming(rf"(?-i:\b({'|'.join(kinds)})\b)")
    assert {path for path in users if not re.match("model/(mixers|ffn|families)/|model/vision/towers", path)} == {
        "model/sublayer.h"
    }
