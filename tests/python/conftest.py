import functools
import json
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import snapshot_download

import onefit

NO_BF16 = "has no bfloat16"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

torch.compiler.set_stance("force_eager")  # bitsandbytes would compile a kernel for each shape.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_model", "real_vlm"} & set(item.fixturenames):
            item.add_marker("downloads")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and os.environ.get("ONEFIT_LONG") != "1":
        pytest.skip("set ONEFIT_LONG=1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of `tiny.make_model(family, **options)`. Tests share the folders, so copy one to change it."""
    folders = {}

    def folder_of(family="llama", **options):
        key = repr((family, sorted(options.items())))
        if key not in folders:
            folders[key] = tiny.make_model(tmp_path_factory.mktemp(family), family, **options)
        return folders[key]

    return folder_of


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """The same for `vision.make_model(family)`."""
    import vision

    return functools.cache(lambda family="qwen3_vl": vision.make_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_ranker(tmp_path_factory):
    return tiny.make_ranker(tmp_path_factory.mktemp("ranker"))


@pytest.fixture(scope="session")
def device():
    return os.environ.get("ONEFIT_TEST_DEVICE", "cpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A GPU that runs as a T4 skips the tests that ask for bf16."""
    try:
        return (yield)
    except onefit.OnefitError as error:
        if "ONEFIT_TEST_DEVICE" in os.environ and NO_BF16 in str(error):
            pytest.skip("needs bf16")
        raise


@pytest.fixture(scope="session")
def has_bf16(tiny_model, device, tmp_path_factory):
    """False on a GPU that runs as a T4."""
    options = {"output_dir": tmp_path_factory.mktemp("plan"), "device": device, "dtype": "bfloat16"}
    try:
        onefit.SFTTrainer(tiny_model(), train_dataset=[{"input_ids": [1, 2]}], **options).close()
    except onefit.OnefitError as error:
        if NO_BF16 not in str(error):
            raise
        return False
    return True


@pytest.fixture
def devices(device, monkeypatch):
    """Gives a list of so many. On a GPU they are all the one card."""
    monkeypatch.setenv("ONEFIT_SHARE_CARDS", "1")
    return lambda count: [f"cpu:{index}" if device == "cpu" else device for index in range(count)]


@pytest.fixture(scope="session")
def real_model():
    files = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=files))


@pytest.fixture(scope="session")
def real_vlm():
    files = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": "*/*"}
    return Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", **files))


@pytest.fixture(autouse=True)
def _subprocesses_import_this_package(monkeypatch):
    """Whichever folder they start in."""
    monkeypatch.setenv("PYTHONPATH", str(Path(onefit.__file__).absolute().parents[1]), prepend=os.pathsep)


@pytest.fixture(autouse=True)
def _log_level_is_restored(caplog):
    """A trainer's `log_level` holds for the whole process."""
    caplog.set_level("INFO", "onefit")


@pytest.fixture
def closing():
    """Gives back an engine or a trainer, and closes it when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def make_llm(closing, tiny_model, device):
    def make(model=None, **options):
        defaults = {"device": device, "dtype": "float32", "max_model_len": 256, "max_num_seqs": 8}
        return closing(onefit.LLM(model or tiny_model(), **defaults | options))

    return make


@pytest.fixture
def serve(closing):
    """Gives a client of a new server for an LLM or a trainer."""
    from serving import Client

    def start(owner, **options):
        server = closing(owner.serve(**{"port": 0, "served_model_name": "base", "shutdown_timeout": 1} | options))
        return Client(server.url, options.get("api_key", "none"))

    return start


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    """Writes splits of rows as `load_dataset` finds them. That then asks the hub for nothing."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def write(name, **splits):
        (folder := tmp_path / name).mkdir()
        for split, rows in splits.items():
            (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return str(folder)

    return write


@pytest.fixture
def training_options(tmp_path, device):
    return {"output_dir": tmp_path / "out", "device": device, "dtype": "float32", "max_steps": 2, "logging_steps": 1}


@pytest.fixture
def make_sft(closing, tiny_model, training_options):
    """The keywords are those of the trainer and of its config."""

    def make(rows, model=None, **options):
        return closing(onefit.SFTTrainer(model or tiny_model(), train_dataset=rows, **training_options | options))

    return make
