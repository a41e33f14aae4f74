"""Metrics reach the JSON Lines file and the trackers. No tracker's service is contacted."""

import dataclasses
import importlib
import json
import re
import sys
from unittest import mock

import pytest

import onefit
from onefit import OnefitError, TrainerCallback

ROWS = [{"input_ids": [1, 2, 3]}] * 2
EVALUATED = {"eval_dataset": ROWS, "eval_strategy": "steps", "eval_steps": 2}


def test_every_run_leaves_its_history_as_json_lines(make_sft, tmp_path):
    class Adder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logs["undefined"] = float("nan")

    trainer = make_sft(ROWS, callbacks=[Adder], **EVALUATED)
    trainer.train()
    lines = (tmp_path / "out" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == [entry | {"undefined": None} for entry in trainer.state.log_history]


def test_tensorboard_reads_what_was_logged(make_sft, tmp_path):
    events = importlib.import_module("tensorboard.backend.event_processing.event_accumulator")
    with make_sft(ROWS, report_to="tensorboard", run_name="first", **EVALUATED) as trainer:
        trainer.train()
    reader = events.EventAccumulator(str(tmp_path / "out" / "runs" / "first")).Reload()
    for tag, name in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        read = {event.step: event.tensor_proto.float_val[0] for event in reader.Tensors(tag)}
        assert read == pytest.approx(
            {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}
        )


@pytest.mark.parametrize("tracker", ["wandb", "trackio"])
def test_a_tracker_is_called_as_its_signatures_ask(tracker, make_sft, monkeypatch):
    package = importlib.import_module(tracker)
    run = mock.create_autospec(package.Run, instance=True)

    def begin(*arguments, **options):
        if tracker == "wandb":
            monkeypatch.setattr(package, "run", run)
        return run

    monkeypatch.setattr(package, "init", mock.create_autospec(package.init, side_effect=begin))
    options = {"report_to": [tracker], "run_name": "first", "model_init_kwargs": {"token": "hf_secret"}}
    options |= {"hub_token": "hf_secret", "hub_private_repo": True}
    with make_sft(ROWS, **options) as trainer:
        trainer.train()
    [begun] = package.init.call_args_list
    assert (begun.kwargs["name"], begun.kwargs["config"]["max_steps"]) == ("first", 2)
    assert "hf_secret" not in repr(begun) + repr(trainer.args) + repr(trainer.args.to_dict())
    assert tracker != "trackio" or begun.kwargs["private"] is True
    assert run.log.call_args_list[1].args[0]["train/loss"] == trainer.state.log_history[1]["loss"]
    run.finish.assert_called_once()


@pytest.mark.parametrize("joins", [False, True])
def test_mlflow_gets_the_metrics_and_only_its_own_run_is_ended(make_sft, monkeypatch, joins):
    class Adder(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            logs["rewards/<lambda>/mean"] = 0.5

    mlflow, run = mock.Mock(__spec__=mock.Mock()), mock.Mock(**{"data.params": {}})
    mlflow.start_run.return_value = run
    mlflow.active_run.side_effect = lambda: run if joins or mlflow.start_run.called else None
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    trainer = make_sft(ROWS, report_to="mlflow", run_name="first", hub_token="hf_secret", callbacks=[Adder])
    trainer.train()
    trainer.end()
    second = mlflow.log_metrics.call_args_list[1]
    assert (second.kwargs["step"], second.args[0]["loss"]) == (2, trainer.state.log_history[1]["loss"])
    assert second.args[0]["rewards/_lambda_/mean"] == 0.5
    assert mlflow.start_run.call_args_list == ([] if joins else [mock.call(run_name="first")])
    assert mlflow.log_params.call_count == mlflow.end_run.call_count == (not joins)
    assert "hf_secret" not in repr(mlflow.mock_calls)


def test_a_steps_line_has_the_main_figures_and_the_time_left(make_sft, monkeypatch, caplog):
    class Clock(TrainerCallback):
        now = 500.0

        def on_step_end(self, args, state, control, **kwargs):
            Clock.now += 1000

    monkeypatch.setattr("onefit.trainers.metrics.time", mock.Mock(monotonic=lambda: Clock.now))
    trainer = make_sft(ROWS, callbacks=[Clock], max_steps=5, save_steps=3)
    trainer.train()
    trainer.train(trainer.log_folder / "checkpoint-3")
    times = re.findall(r"step (\d)/5  loss .* grad_norm .* about (\S+) left", caplog.text)
    assert times == [("1", "1:06:40"), ("2", "0:50:00"), ("3", "0:33:20"), ("4", "0:16:40"), ("4", "0:16:40")]
    assert "entropy" in trainer.state.log_history[0] and "entropy" not in caplog.text


def test_a_tracker_that_is_not_installed_is_named_before_training(make_sft, monkeypatch):
    monkeypatch.setitem(sys.modules, "trackio", None)
    with pytest.raises(OnefitError, match="pip install trackio"):
        make_sft(ROWS, report_to="trackio")


def test_a_scripts_secrets_are_hidden_at_any_depth():
    @dataclasses.dataclass
    class Config(onefit.SFTConfig):
        apikey: str = "hunter2"
        api_keys: tuple = ("hunter2",)
        servers: tuple = ({"api_key": "hunter2"},)
        judge: dict = dataclasses.field(default_factory=lambda: {"headers": {"Authorization": "hunter2"}, "n": 3})

    shown = Config().to_dict()
    assert "hunter2" not in repr(shown) and shown["judge"]["n"] == 3
