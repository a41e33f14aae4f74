"""The `onefit` command."""

import argparse
import json
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from onefit.cli import export, generate, serve, tools, train
from onefit.cli.generate import ChatFlags, PromptFlags, SamplingFlags
from onefit.cli.inputs import DataFlags, LoraFlags, ModelFlags
from onefit.cli.scoring import JudgeFlags, RewardFlags, ToolFlags
from onefit.config.distillation import DistillationConfig
from onefit.config.dpo import DPOConfig
from onefit.config.flags import add_flags, as_flags, build, read_config, unknown_option
from onefit.config.grpo import GRPOConfig
from onefit.config.kto import KTOConfig
from onefit.config.llm import LLMConfig
from onefit.config.online_dpo import OnlineDPOConfig
from onefit.config.options import Options
from onefit.config.orpo import ORPOConfig
from onefit.config.reward import RewardConfig
from onefit.config.rloo import RLOOConfig
from onefit.config.sft import SFTConfig
from onefit.console import escape_what_stdout_cannot_encode
from onefit.errors import DoesNotFit, OnefitError
from onefit.plan import Plan


class Command(NamedTuple):
    summary: str
    flags: Sequence[type[Options]]  # `run` and `plan` take one object of each class.
    run: Callable[..., None]
    plan: Callable[..., Plan] | None = None


def _training(summary: str, make: Callable[..., Any], *flags: type[Options]) -> Command:
    return Command(
        summary,
        (ModelFlags, LoraFlags, DataFlags, serve.TrainingServerFlags, *flags),
        partial(train.run, make),
        partial(train.plan, make),
    )


COMMANDS = {
    "sft": _training("fine-tune on examples", train.sft, SFTConfig),
    "dpo": _training("fine-tune on pairs of a better and a worse answer", train.dpo, DPOConfig),
    "kto": _training("fine-tune on answers that are labelled good or bad", train.kto, KTOConfig),
    "orpo": _training("fine-tune on pairs, with no reference model", train.orpo, ORPOConfig),
    "grpo": _training("fine-tune on rewards", train.grpo, RewardFlags, ToolFlags, GRPOConfig),
    "rloo": _training("fine-tune on rewards, with a leave-one-out baseline", train.rloo, RewardFlags, RLOOConfig),
    "online-dpo": _training(
        "fine-tune on a judge's verdicts", train.online_dpo, RewardFlags, JudgeFlags, OnlineDPOConfig
    ),
    "reward": _training("train a reward model on pairs", train.reward, RewardConfig),
    "distillation": _training("fine-tune on a teacher's distributions", train.distillation, DistillationConfig),
    "generate": Command(
        "complete prompts", (ModelFlags, PromptFlags, SamplingFlags, LLMConfig), generate.generate, generate.plan
    ),
    "chat": Command("talk to a model", (ModelFlags, ChatFlags, SamplingFlags, LLMConfig), generate.chat, generate.plan),
    "serve": Command(
        "answer OpenAI's API over HTTP", (ModelFlags, serve.ServerFlags, LLMConfig), serve.serve, generate.plan
    ),
    "merge": Command("fold an adapter into its base model", (ModelFlags, tools.MergeFlags), tools.merge),
    "export": Command("write a GGUF file or NF4 safetensors", (ModelFlags, export.ExportFlags), export.run),
    "devices": Command("list the devices and who holds their memory", (), tools.devices),
}


def _add_arguments(parser: argparse.ArgumentParser, command: Command) -> None:
    if serve.ServerFlags in command.flags:
        parser.add_argument("MODEL", nargs="?", help="the same as --model")
    if command.flags:
        parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags win over it")
        add_flags(parser, command.flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("onefit", description="Fine-tune and generate from one copy of the weights.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.summary, allow_abbrev=False)
        _add_arguments(subparser, command)
    plan = commands.add_parser("plan", help="show the memory that a job would take, and run nothing")
    jobs = plan.add_subparsers(dest="job", required=True)
    for name, command in COMMANDS.items():
        if command.plan:
            job = jobs.add_parser(name, help=command.summary, allow_abbrev=False)
            job.add_argument("--json", action="store_true", help="print only the plan, as JSON")
            _add_arguments(job, command)
    return parser


def _print_plan(make_plan: Callable[[], Plan], as_json: bool) -> None:
    def show(plan: Plan) -> None:
        print(json.dumps(plan.to_dict(), indent=2) if as_json else plan, flush=True)

    try:
        show(make_plan())
    except DoesNotFit as error:
        show(error.plan)
        raise


def _run(argv: Sequence[str] | None) -> None:
    parser = _parser()
    arguments, strays = parser.parse_known_args(argv)
    values = vars(arguments)
    name, job, as_json, config = (values.pop(key, None) for key in ("command", "job", "json", "config"))
    command = COMMANDS[job or name]
    for flag in (stray for stray in strays if stray.startswith("--")):
        raise unknown_option(flag[2:].partition("=")[0].replace("-", "_"), command.flags)
    if strays:
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    if model := values.pop("MODEL", None):
        values["model_name_or_path"] = model
    if RewardFlags not in command.flags:
        # transformers spends seconds importing torch if it is installed. Only rewards, tools and judges need it.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from_file = read_config(config) if config else {}
    options = build(({"find_limits": True} if job else {}) | from_file, values, command.flags)
    if job and (plan := command.plan):
        _print_plan(lambda: plan(*options), as_json)
    else:
        command.run(*options)


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 1 if the job does not fit, and for nothing else. Python would give that for any failure."""
    escape_what_stdout_cannot_encode()
    try:
        _run(argv)
    except DoesNotFit as error:
        print(f"onefit: error: {as_flags(str(error))}", file=sys.stderr)
        return 1
    except OnefitError as error:
        print(f"onefit: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("onefit: interrupted.", file=sys.stderr)
        return 130
    except SystemExit as error:  # From a user's reward function, say.
        if isinstance(error.code, int | None) and error.code != 1:
            raise
        traceback.print_exc()
        return 2
    except Exception:
        traceback.print_exc()
        return 2
    return 0
