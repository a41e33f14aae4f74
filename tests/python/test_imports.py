"""The package's imports go one way. Those within a function or under TYPE_CHECKING count too."""

import ast
import graphlib

from paths import ROOT

SOURCE = ROOT / "python"
# Each imports only from those before it.
LAYERS = [
    *("plan", "errors", "console", "files", "missing", "config", "ranks", "models", "export", "images", "data"),
    *("inference", "judges", "server", "llm", "trainers", "scripts", "cli", "__main__"),
]
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE / "onefit").rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in {*MODULES, "onefit._core"} else node.module


IMPORTS = {name: MODULES.keys() & set(imported_by(path)) for name, path in MODULES.items()}


def test_there_is_no_circle_of_imports():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())  # Its CycleError names the circle.
    assert order.index("onefit.server.server") < order.index("onefit.llm") < order.index("onefit")


def test_no_layer_imports_a_later_one():
    def rank(module):
        return len(LAYERS) if module == "onefit" else LAYERS.index(module.split(".")[1])

    assert [(name, other) for name, others in IMPORTS.items() for other in others if rank(other) > rank(name)] == []
