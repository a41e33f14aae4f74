"""Scripted models of each family's format, behind its chat template: in the server, and in GRPO's rollouts."""

import json
import re
from contextlib import ExitStack
from typing import NamedTuple

import anthropic
import pytest
import tiny
from chat_formats import calling, tokenizer_of
from messages import assistant, user
from serving import HELLO, Client, streamed_calls

import onefit
from onefit.data.chat import Template
from onefit.trainers.tools import describe_tools

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def rhyme(count: int, word: str):
    """Rhymes.

    Args:
        count: How often.
        word: With what.
    """
    return repr((count, word))


TOOLS = describe_tools([rhyme])
CALL = {"name": "rhyme", "arguments": {"count": 2, "word": "12"}}


class Script(NamedTuple):
    """No token may come twice, so a marker's second use is spelt out."""

    prompt_end: str
    tokens: list[str]
    reasoning: str | None = "Hm hm."
    content: str | None = None


THOUGHT = ["Hm", " hm."]
SCRIPTS = {
    "qwen3_8": Script(
        "Ċ",
        [
            *(*THOUGHT, "</think>", "\n\n", "<tool_call>", "\n<function=rhyme>\n<parameter=count>\n2"),
            *("\n</parameter>\n<parameter=word>\n12", "\n</parameter>\n</function>\n", "</tool_call>", tiny.END),
        ],
    ),
    "gemma4_v5": Script(
        "Ċ",
        [
            *("<|channel>", "thought", "\nHm", " hm.", "<channel|>", "<|tool_call>", "call:rhyme{count:2,word:"),
            *('<|"|>', '12<|"|>}', "<tool_call|>", "<|tool_response>", "<tool_response|>", "Done.", "<eos>"),
        ],
    ),
    "lfm2_2_5": Script(
        "Ċ",
        [
            "<think>Hm",
            " hm.</th",
            "ink>",
            "<|tool_call_start|>",
            "[rhyme(count=2, word='12')]",
            "<|tool_call_end|>",
            tiny.END,
        ],
    ),
    "olmo3": Script("Ċ", ["<function_calls>", 'rhyme(count=2, word="12")', "</function_calls>", tiny.PAD], None),
    "ministral3": Script(
        "[/INST]",
        ["[THINK]", *THOUGHT, "[/THINK]", "[TOOL_CALLS]", "rhyme", "[ARGS]", json.dumps(CALL["arguments"]), "</s>"],
    ),
    "granite3": Script("<|end_of_role|>", ["<|tool_call|>", json.dumps([CALL]), "<|end_of_text|>"], None),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    folders = {}

    def make(name):
        if name not in folders:
            tokenizer, script = tokenizer_of(name), SCRIPTS[name]
            # The long lines of a template's instructions become tokens, to keep prompts short.
            prompt = Template(tokenizer, tools=TOOLS).prompt(HELLO)
            lines = [each for each in re.split(r"\n|<[^<>]*>|\[[^][]*\]", prompt) if len(each) > 20]
            tokenizer.add_tokens([each for each in script.tokens + lines if each not in tokenizer.get_vocab()])
            folder = tiny.make_scripted_model(
                tmp_path_factory.mktemp(name),
                tokenizer,
                [script.prompt_end, *script.tokens],
                max_position_embeddings=2048,
            )
            (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))
            folders[name] = folder
        return folders[name]

    return make


@pytest.fixture(scope="module")
def client_of(folder_of, device):
    """The servers get no parser's name."""
    clients = {}
    with ExitStack() as stack:

        def start(name):
            if name not in clients:
                llm = onefit.LLM(
                    folder_of(name),
                    device=device,
                    dtype="float32",
                    max_model_len=2048,
                    max_num_seqs=2,
                    memory_budget="1GiB" if device == "cpu" else "3GiB",
                )
                clients[name] = Client(stack.enter_context(llm).serve(port=0, served_model_name="base").url)
            return clients[name]

        yield start


def chat(client, **fields):
    answer = client.post(CHAT, **{"messages": HELLO, "max_tokens": 60} | fields).json()
    assert "choices" in answer, answer
    message = answer["choices"][0]["message"]
    calls = [
        each["function"] | {"arguments": json.loads(each["function"]["arguments"])}
        for each in message.get("tool_calls", [])
    ]
    return message.get("reasoning"), message["content"], calls


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_call_is_read_free_strict_forced_and_beside_a_json_format(name, client_of):
    client, expected = client_of(name), (SCRIPTS[name].reasoning, None, [CALL])
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    requests = [{"tools": TOOLS}, {"tools": strict}, {"tools": TOOLS, "response_format": {"type": "json_object"}}]
    requests += [{"tools": TOOLS, "tool_choice": "required"}] * (name not in ("ministral3", "granite3"))
    for fields in requests:
        assert chat(client, **fields) == expected
    stream = client.post(CHAT, messages=HELLO, tools=TOOLS, stream=True).text
    assert streamed_calls(stream) == [CALL | {"arguments": json.dumps(CALL["arguments"])}]
    assert '"finish_reason":"tool_calls"' in stream.replace(" ", "")


def test_a_forced_call_in_json_follows_mistrals_reasoning(client_of):
    tools = [{"type": "function", "function": {"name": "now"}}]
    bias = dict.fromkeys((9, 10, 13, 32), -10)
    reply = chat(client_of("ministral3"), tools=tools, tool_choice="required", logit_bias=bias)
    assert reply == ("Hm hm.", None, [{"name": "now", "arguments": {}}])


def test_a_forced_call_that_is_cut_short_has_its_arguments_so_far(client_of):
    ask = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "max_tokens": 7}
    (choice,) = client_of("qwen3_8").post(CHAT, **ask).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (call["function"]["arguments"], choice["finish_reason"]) == ('{"count": 2, "word": "12', "length")
    assert streamed_calls(client_of("qwen3_8").post(CHAT, **ask, stream=True).text) == [call["function"]]


def test_no_call_is_begun_under_tool_choice_none(client_of):
    answer = client_of("olmo3").post(CHAT, messages=HELLO, tools=TOOLS, tool_choice="none", max_tokens=1).json()
    assert "<function_calls>" not in answer["choices"][0]["message"]["content"]


def test_gemmas_turn_goes_on_through_anthropics_client(client_of):
    options = {"api_key": "none", "max_retries": 0, "http_client": anthropic.DefaultHttpxClient(trust_env=False)}
    api = anthropic.Anthropic(base_url=client_of("gemma4_v5").url, **options).messages
    ask = {"model": "base", "max_tokens": 60}
    ask["tools"] = [{"name": "rhyme", "description": "Rhymes.", "input_schema": TOOLS[0]["function"]["parameters"]}]
    with api.stream(messages=HELLO, **ask) as stream:
        first = stream.get_final_message()
    thinking, call = first.content
    assert (thinking.thinking, call.input, first.stop_reason) == ("Hm hm.", CALL["arguments"], "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "delve"}
    second = api.create(messages=[*HELLO, assistant(first.content), user([result])], **ask)
    assert ([each.text for each in second.content], second.stop_reason) == (["Done."], "end_turn")


@pytest.mark.parametrize("name", ["qwen3_8", "gemma4_v5", "ministral3"])
def test_a_budget_ends_the_reasoning(name, client_of):
    client = client_of(name)
    for tokens, reasoning in ((0, None), (2, "Hm hm."), (3, "Hm hm.")):
        assert chat(client, tools=TOOLS, thinking_token_budget=tokens) == (reasoning, None, [CALL])
    for fields in ({}, {"response_format": {"type": "json_object"}}):
        assert chat(client, tools=TOOLS, thinking_token_budget=1, **fields) == ("Hm", None, [CALL])
    thinking = {"type": "enabled", "budget_tokens": 1}
    answer = client.post(MESSAGES, messages=HELLO, max_tokens=60, thinking=thinking).json()
    assert answer["content"][0]["thinking"] == "Hm"
    error = client.post(CHAT, messages=HELLO, thinking_token_budget=1, ignore_eos=True).json()["error"]
    assert "do not go with a thinking budget" in error["message"]


def test_an_effort_goes_to_the_template_as_one_that_it_takes_or_sets_a_budget(client_of):
    def prompt(effort):
        ask = {"messages": HELLO, "max_tokens": 1, "return_prompt_text": True, "reasoning_effort": effort}
        return client_of("qwen3_8").post(CHAT, **ask).json()["prompt_text"]

    tokenizer = tokenizer_of("qwen3_8")
    for asked, taken in {"minimal": "low", "medium": "medium", "high": "xhigh", "max": "xhigh", "none": None}.items():
        variables = {"reasoning_effort": taken} if taken else {"enable_thinking": False}
        assert prompt(asked) == tokenizer.apply_chat_template(
            HELLO, tokenize=False, add_generation_prompt=True, **variables
        )
    assert chat(client_of("ministral3"), tools=TOOLS, reasoning_effort="none") == (None, None, [CALL])
    assert chat(client_of("ministral3"), tools=TOOLS, reasoning_effort="high") == ("Hm hm.", None, [CALL])


def test_an_agents_system_turns_are_joined_and_its_results_put_in_order(client_of):
    turn = calling(("rhyme", {}), ("rhyme", {"count": 1}))
    turn["tool_calls"] = [call | {"id": name} for call, name in zip(turn["tool_calls"], "ab", strict=True)]
    results = [{"role": "tool", "tool_call_id": name, "content": f"for {name}"} for name in "ba"]
    messages = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, *HELLO, turn, *results]
    answer = client_of("qwen3_8").post(CHAT, messages=messages, max_tokens=1, return_prompt_text=True).json()
    assert re.search("One.\n\nTwo.*for a.*for b", answer["prompt_text"], re.DOTALL)


@pytest.fixture
def rollout(folder_of, closing, training_options):
    """The arguments of the reward function, and the tokenizer."""

    def run(name, **options):
        got = {}
        sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1, "top_k": 1}
        options = training_options | sizes | {"max_completion_length": 150} | options
        reward = lambda **arguments: got.update(arguments) or [0, 1]  # noqa: E731
        trainer = closing(onefit.GRPOTrainer(folder_of(name), reward, train_dataset=[{"prompt": HELLO}], **options))
        trainer.train()
        return got, trainer.processing_class

    return run


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_rollout_calls_its_tool_and_gets_the_result_as_the_template_writes_it(name, rollout):
    got, tokenizer = rollout(name, tools=[rhyme], max_tool_calling_iterations=1)
    turn, result, _ = got["completions"][0]
    thought = {"reasoning_content": SCRIPTS[name].reasoning} if SCRIPTS[name].reasoning else {}
    assert turn == calling(tuple(CALL.values()), **thought)
    assert result == {"role": "tool", "name": "rhyme", "content": "(2, '12')"}
    prompt = Template(tokenizer).prompt([*HELLO, turn, result])
    after_call = re.split(r"</tool_call>|<tool_call\|>|<\|tool_call_end\|>|</function_calls>|\"12\"\}[]}]*", prompt)[-1]
    if name == "olmo3":  # The model's own end token stays.
        after_call = after_call.replace(tiny.END, tiny.PAD, 1)
    assert after_call in tokenizer.decode(got["completion_ids"][0])


def test_reasoning_in_special_tokens_is_apart_in_a_rollout_with_no_tools(rollout):
    got, _ = rollout("gemma4_v5", max_completion_length=5)
    assert got["completions"][0] == [{"role": "assistant", "content": "", "reasoning_content": "Hm hm."}]
    got, _ = rollout("qwen3_8", max_completion_length=3)
    assert got["completions"][0] == [assistant("Hm hm.</think>")]
