"""The plan's bars, the dry run and report.html."""

import itertools
import json
import re
from dataclasses import dataclass
from html.parser import HTMLParser

import oracle
import pytest

import onefit
from onefit.cli import main

HOSTILE = "</div></pre><script>alert(1)</script><img src=x onerror=alert(2)>&amp;"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())


def test_each_phase_has_a_bar_of_its_share(make_sft):
    trainer = make_sft(oracle.random_rows([200] * 8), memory_budget="2GiB")
    plan = oracle.planned(trainer)
    bars = dict(re.findall(r"(\w+) +[\d.]+ \w+  \[(#+)\.*\]", str(trainer.plan)))
    shares = {name: size / plan.arena for name, size in plan.phases.items()} | {"total": plan.total / 2**31}
    assert {name: len(bar) / 32 for name, bar in bars.items()} == pytest.approx(shares, abs=1 / 32)


@pytest.mark.parametrize(
    ("job", "rows", "shown"),
    [
        (
            "sft",
            [{"prompt": "x" * 30, "completion": "y"}, {"prompt": "Ä\x1b is", "completion": " é" + "z" * 30}],
            "2 rows, of which 2 were cut and 1 dropped.*\n\nÄ\\\\x1b is⟦ ézzzzzzz⟧$",
        ),
        ("dpo", [{"prompt": "a", "chosen": "b", "rejected": "c"}], "0 were cut and 0 dropped.*\na⟦b<.*>⟧\n\na⟦c<.*>⟧$"),
        ("online-dpo --max_new_tokens=12", [{"prompt": "abcdef"}], "1 were cut.*\n\ncdef$"),
    ],
    ids=["sft", "dpo", "online"],
)
def test_a_dry_run_shows_the_plan_and_the_data_and_leaves_nothing(tiny_model, tmp_path, capsys, job, rows, shown):
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [f"--model={tiny_model()}", f"--dataset_name={tmp_path}/rows.json", f"--output_dir={tmp_path}/out"]
    assert main([*job.split(), *flags, "--max_length=16", "--dry-run"]) == 0
    assert re.search(f"fits in.*{shown}", capsys.readouterr().out, re.DOTALL)
    assert not (tmp_path / "out").exists()


def test_the_report_has_curves_memory_and_completions_as_text(tiny_model, tmp_path, device):
    def reward(completion_ids, log_extra, **_):
        log_extra(HOSTILE, [HOSTILE] * len(completion_ids))
        return oracle.id_sum(completion_ids)

    options = {"max_steps": 3, "run_name": HOSTILE, "eval_prompts": [HOSTILE], "eval_strategy": "steps"}
    with oracle.grpo_trainer(tiny_model(), reward, [HOSTILE] * 2, tmp_path, device, **options) as trainer:
        trainer.train()
        peak = onefit._core.format_bytes(oracle.used(trainer)["peak"])
    page = Page(tmp_path)
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any(attributes.keys() & {"src", "href"} for _, attributes in page.tags)
    # The title, a heading, two cells a completion, a setting and the data.
    assert page.texts.count(HOSTILE) == 2 + 1 + 2 * 4 + 1 + 1
    assert {"loss", "reward", "tokens a second", peak} <= set(page.texts)

    at = page.tags.index(next(each for each in page.tags if each[1].get("aria-label") == "grad_norm by step"))
    heights = [100 - float(point.split(",")[1]) for point in page.tags[at + 1][1]["points"].split()[1:]]
    norms = oracle.logged(trainer, "grad_norm")
    assert heights == pytest.approx([100 * (each - min(norms)) / (max(norms) - min(norms)) for each in norms], abs=0.1)


def test_the_report_and_the_checkpoints_have_the_settings_and_no_secret(make_sft):
    @dataclass
    class Config(onefit.SFTConfig):
        judge_key: str = "secret-1"
        wandb_token: str = "secret-4"
        login: str = "me:own"

    args = Config(hub_token="secret-2", model_init_kwargs={"token": "secret-3"}, learning_rate=0.003)
    trainer = make_sft(oracle.random_rows([9] * 4), args=args, peft_config=onefit.LoraConfig(r=3))
    trainer.train()
    texts = list(filter(None, Page(trainer.args.output_folder).texts))
    pairs = list(itertools.pairwise(texts))
    assert pairs.index(("learning_rate", "0.003")) < pairs.index(("r", "3")) < pairs.index(("adam_beta1", "0.9"))
    assert "secret" not in "".join(texts).replace(trainer.args.output_dir, "")
    saved = json.loads((trainer.args.output_folder / "checkpoint-2" / "training_args.json").read_text())
    assert (saved["learning_rate"], saved["loss_type"], saved["max_steps"]) == (0.003, trainer.args.loss_type, 2)
    assert "secret-" not in str(saved) and "login" not in saved
    for_trackers = trainer.args.to_dict()
    assert "secret-" not in str(for_trackers) and for_trackers["login"] == "me:own"
