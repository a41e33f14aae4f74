"""The manual's examples, each page's in order, on a tiny model. Those of learning.md are in test_examples.py."""

import io
import json
import re
import shlex
import sys
from pathlib import Path

import oracle
import pytest

import onefit
from onefit.cli import main
from onefit.server.server import Server

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if page.stem not in ("learning", "development", "performance") and BLOCK.search(page.read_text())
]
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_examples_run(page, tiny_model, tiny_vlm, tmp_path, monkeypatch, closing, make_sft):
    model = tiny_model("qwen3_moe" if page.stem == "experts" else "llama", max_position_embeddings=2048)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    Path("models").symlink_to(ROOT / "models")
    Path("rows.jsonl").write_text(json.dumps({"text": "The sea is wide."}))
    oracle.make_adapter(model, "adapters/sql")
    stand_ins = {
        r"(HuggingFaceTB|Qwen)/[\w.-]+": str(tiny_vlm() if page.stem == "vision" else model),
        r'"cuda:': '"cpu:',
        r"port=8000": "port=0",
        r"^onefit serve": "onefit serve --port 0",
    }

    def serve_once(server):
        """In place of waiting for a signal, it runs the client that the page shows."""
        stand_ins["http://127.0.0.1:8000"] = server.url
        if blocks and "OpenAI(" in blocks[0][1]:
            run(*blocks.pop(0))
        server.close()

    def run(language, code):
        for pattern, replacement in stand_ins.items():
            code = re.sub(pattern, replacement, code, flags=re.MULTILINE)
        if language == "python":
            return exec(code, names)
        for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
            assert program in ("pip", "make") or (program, main(arguments)) == ("onefit", 0), arguments

    monkeypatch.setattr(Server, "wait", serve_once)
    # What excerpts leave to the reader.
    names = vars(onefit) | {"name": model, "reward": oracle.id_sum, "prompts": ["a", "b"]}
    names |= {"chats": [{"prompt": CHAT, "completion": [{"role": "assistant", "content": "Hello"}]}]}
    if page.stem == "serving":
        names["trainer"] = make_sft("rows.jsonl")
    blocks = BLOCK.findall(page.read_text())
    while blocks:
        run(*blocks.pop(0))


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles], page.name
