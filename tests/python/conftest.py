import os
from pathlib import Path

import pytest
import tiny
from huggingface_hub import snapshot_download

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure(config):
    config.addinivalue_line("markers", "long: too slow for every run; set ONEFIT_LONG=1 to include it")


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
def device():
    return os.environ.get("ONEFIT_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def real_model():
    files = ["config.json", "generation_config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(REAL_MODEL, allow_patterns=files))
