"""Tool calls in GRPO rollouts."""

import functools
from pathlib import Path

import pytest
import tiny
import trl

from onefit import GRPOTrainer, OnefitError, SamplingParams
from onefit.data.chat import Template
from onefit.trainers.async_runner import AsyncRunner
from onefit.trainers.tools import ToolExecutor, describe_tools

CALL = '<tool_call>{"name": "divide", "arguments": {"a": 6, "b": 3}}</tool_call>'
DIVIDE = {"type": "function", "function": {"name": "divide", "arguments": {"a": 6, "b": 3}}}
ROWS = [{"prompt": [{"role": "user", "content": "6 / 3?"}]}]


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return tiny.make_caller(tmp_path_factory.mktemp("caller"), CALL)


@pytest.fixture
def run(closing, caller, training_options):
    """Trains one step. Gives what the reward function got, and the log entry."""

    def run_step(tools, rows=ROWS, **options):
        def reward(**arguments):
            calls.append(arguments)
            return [0, 1]

        calls = []
        sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 100, "max_steps": 1}
        options = training_options | sizes | {"top_k": 1, "max_tool_calling_iterations": 2} | options
        trainer = closing(GRPOTrainer(caller, reward, train_dataset=rows, tools=tools, **options))
        trainer.train()
        return calls[0], trainer.state.log_history[0], trainer.processing_class

    return run_step


def test_replies_go_back_to_the_model_and_to_the_reward_function(run):
    got, log, tokenizer = run([divide])
    turn = {"role": "assistant", "content": "", "tool_calls": [DIVIDE]}
    reply = {"role": "tool", "name": "divide", "content": "2.0"}
    assert got["completions"] == [[turn, reply, turn, reply, turn]] * 2
    between = f"\n{tiny.START}tool\n2.0{tiny.END}\n{tiny.START}assistant\n"
    assert tokenizer.decode(got["completion_ids"][0]) == between.join([CALL + tiny.END] * 3)
    assert (log["tools/call_frequency"], log["tools/failure_frequency"]) == (2, 0)
    assert log["completions/mean_length"] == 6  # The model's own tokens.


def test_the_cache_holds_a_rollout_between_its_turns_and_not_after_the_update(closing, caller, training_options):
    rows, cached = [{"prompt": [{"role": "user", "content": "6 / 3?" * 8}]}], []

    def ask():
        params = SamplingParams(max_tokens=1)
        (output,) = trainer.llm.chat(rows[0]["prompt"], params, tools=describe_tools([probe]))
        cached.append(output.num_cached_tokens / len(output.prompt_token_ids))

    @functools.wraps(divide)
    def probe(a, b):
        ask()
        return a / b

    options = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 100, "max_steps": 1}
    options = training_options | options | {"top_k": 1, "max_tool_calling_iterations": 1}
    trainer = closing(GRPOTrainer(caller, lambda **_: [0, 1], train_dataset=rows, tools=[probe], **options))
    trainer.train()
    ask()
    assert cached[0] > 0.7 and cached[-1] == 0


def test_with_stale_rollouts_each_step_calls_its_own_tools(run):
    got, log, _ = run([divide], rows=ROWS * 3, max_steps=3, max_staleness=2, learning_rate=0.0)
    assert got["completions"] == run([divide])[0]["completions"]
    assert log["tools/call_frequency"] == 2


def test_an_exception_or_an_unknown_name_goes_back_as_text(run):
    async def failing(a: int, b: int):
        raise ValueError("busy")

    def other(a: int, b: int): ...

    failing.__name__, failing.__doc__, other.__doc__ = "divide", divide.__doc__, divide.__doc__
    for tool, error in ((failing, "busy"), (other, "Tool divide not found.")):
        got, log, _ = run([tool], max_tool_calling_iterations=1)
        assert got["completions"][0][1]["content"] == str({"error": error})
        assert log["tools/failure_frequency"] == 1


def test_a_reply_that_does_not_fit_ends_the_rollout(run):
    got, _, _ = run([divide], max_completion_length=30, max_tool_calling_iterations=None)
    assert [message["role"] for message in got["completions"][0]] == ["assistant", "tool", "assistant"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_reply_has_the_tokens_that_a_stock_template_writes(name):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<|eot_id|>", "</tool_call>"]})
    folder = Path(trl.__file__).parent / "chat_templates"
    tokenizer.chat_template = (folder / f"{name}.jinja").read_text()
    reply = {"role": "tool", "name": "divide", "content": "2.0"}
    chat = [*ROWS[0]["prompt"], {"role": "assistant", "content": "", "tool_calls": [DIVIDE]}, reply]
    whole = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    end = tokenizer.convert_tokens_to_ids("<|eot_id|>" if "llama" in name else tiny.END)
    calling_turn_ends = [index for index, token in enumerate(whole) if token == end][-2]
    executor = ToolExecutor({"": [divide]}, Template(tokenizer), AsyncRunner())
    assert executor._suffix([reply], ended=True) == whole[calling_turn_ends + 1 :]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda a: a]}, "needs type hints and a docstring"),
        ({"tools": ["divide"]}, "must be Python functions"),
        ({"tools": [divide, divide]}, "same name"),
        ({"tools": [divide], "rows": [{"prompt": "6 / 3?"}]}, "prompt of messages"),
        (
            {"tools": [divide], "chat_template_kwargs": {"chat_template": "{{ messages[0].content }}"}},
            "writes tool calls",
        ),
    ],
)
def test_tools_that_cannot_work_are_refused(options, message, run):
    with pytest.raises(OnefitError, match=message):
        run(**options)
