"""gpt-oss's harmony format: read, constrained, served and trained on."""

import json

import pytest
import tiny
from chat_formats import calling, tokenizer_of
from messages import assistant, user
from serving import HELLO

import onefit
from onefit.data.chat import Template
from onefit.data.reasoning_tags import HARMONY
from onefit.inference.output_parser import OutputParser
from onefit.inference.structured import GrammarCompiler, Reasoning
from onefit.server.tool_calls import CallConstraints
from onefit.trainers.replies import ReplyReader
from onefit.trainers.tools import describe_tools

TOKENIZER = tokenizer_of("gptoss")
READER = ReplyReader(Template(TOKENIZER))
THOUGHT = "<|channel|>analysis<|message|>Hm to= hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HEADERS = [
    "<|channel|>commentary to=functions.rhyme <|constrain|>json<|message|>",
    " to=functions.rhyme<|channel|>commentary json<|message|>",
]


def rhyme(count: int):
    """Rhymes.

    Args:
        count: How often.
    """
    return count * "la"


TOOLS = {each["function"]["name"]: each["function"] | {"strict": True} for each in describe_tools([rhyme])}


@pytest.mark.parametrize("thought", ["", THOUGHT])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{FINAL}Go to=Rome.<|return|>", assistant("Go to=Rome.")),
        *((header + '{"count": 2}<|call|>', calling(("rhyme", {"count": 2}))) for header in HEADERS),
        (
            f'<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{HEADERS[0]}{{"count": 2}}',
            calling(("rhyme", {"count": 2}), content="Wait."),
        ),
    ],
)
def test_a_reply_is_read_whole_and_token_by_token(thought, text, message):
    form = READER.output_format(Template(TOKENIZER).prompt(HELLO), TOOLS)
    ids = TOKENIZER.encode(thought + text)
    assert READER.read(ids, form) == message | ({"reasoning_content": "Hm to= hm."} if thought else {})
    parser = OutputParser(form)
    parts = [part for token in ids for part in parser.add(TOKENIZER.decode([token]), last=False)]
    parts += parser.add("", last=True)
    assert "".join(value for kind, value in parts if kind == "content") == message["content"]
    assert [value for kind, value in parts if kind == "tool_calls"] == [
        each["function"] for each in message.get("tool_calls", [])
    ]


def test_constraints_keep_the_headers_and_the_schemas():
    compiler, calls, reasoning = GrammarCompiler(TOKENIZER), CallConstraints(TOKENIZER), Reasoning(HARMONY, begun=False)

    def allows(constraint, text):
        follow, last = constraint(), None
        for token in TOKENIZER.encode(text):
            if not follow(last).allows(token):
                return False
            last = token
        return True

    answer = {"json_object": True}
    constraints = {
        "answer": compiler.compile(answer, reasoning),
        "forced": compiler.compile(calls.forced(TOOLS, READER.form), reasoning),
        "either": compiler.compile(calls.calls_or_answer(TOOLS, READER.form, answer), reasoning),
        "strict": compiler.compile(calls.strict(TOOLS, READER.form)),
        "none": compiler.compile(calls.strict({}, READER.form)),
    }
    allowed_by = {
        f'{FINAL}{{"a": 1}}': {"answer", "either", "strict", "none"},
        f"{FINAL}Free text, to=Rome.": {"strict", "none"},
        '{"a": 1}': set(),
        **{f'{header}{{"count": 2}}<|call|>': {"forced", "either", "strict"} for header in HEADERS},
        f'{HEADERS[0]}{{"count": "two"}}': set(),
    }
    for text, names in allowed_by.items():
        for thought in ("", THOUGHT):
            assert {name for name, each in constraints.items() if allows(each, thought + text)} == names, text


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """No token may come twice, so the second message's tags are spelt out."""
    tokenizer = tokenizer_of("gptoss")
    second = '<|start|>assistant<|channel|>commentary to=functions.rhyme json<|message|>{"count": 2}'
    script = ["assistant", "<|channel|>", "analysis", "<|message|>", "Hm.", "<|end|>", second, "<|call|>"]
    tokenizer.add_tokens([each for each in script if each not in tokenizer.get_vocab()])
    return tiny.make_scripted_model(tmp_path_factory.mktemp("caller"), tokenizer, script, max_position_embeddings=2048)


def test_the_server_stops_at_a_call(caller, make_llm, serve):
    client = serve(make_llm(caller, max_model_len=2048))
    ask = {"messages": HELLO, "tools": describe_tools([rhyme]), "temperature": 0, "max_tokens": 30}
    (choice,) = client.post("/v1/chat/completions", **ask).json()["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["reasoning"]) == ("tool_calls", "Hm.")
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("rhyme", {"count": 2})


def test_tool_choice_none_keeps_a_call_from_being_written(caller, make_llm, serve):
    client = serve(make_llm(caller, max_model_len=2048))
    ask = {"tools": describe_tools([rhyme]), "temperature": 0, "max_tokens": 30, "return_token_ids": True}

    def written(**more):
        (choice,) = client.post("/v1/chat/completions", **ask | {"messages": HELLO} | more).json()["choices"]
        return onefit.AutoTokenizer.from_pretrained(caller).decode(choice["token_ids"])

    assert "to=functions" in written()
    assert written(tool_choice="none").startswith(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"
    )
    assert "to=functions" not in written(tool_choice="none")
    # An open message needs no header.
    open_reply = {
        "messages": [*HELLO, assistant("Hm.")],
        "continue_final_message": True,
        "add_generation_prompt": False,
    }
    assert not written(**open_reply, tool_choice="none").startswith("<|channel|>")
    strict = {"tools": [{"type": "function", "function": TOOLS["rhyme"]}]}
    refusal = client.post("/v1/chat/completions", **ask | open_reply | strict)
    assert refusal.status_code == 400 and "strict tools" in refusal.text


def test_a_rollout_gets_its_result_under_the_tools_name(caller, closing, training_options):
    got = {}
    options = training_options | {"num_generations": 2, "per_device_train_batch_size": 2, "max_steps": 1, "top_k": 1}
    options |= {"max_completion_length": 150, "tools": [rhyme], "max_tool_calling_iterations": 1}
    reward = lambda **arguments: got.update(arguments) or [0, 1]  # noqa: E731
    trainer = closing(onefit.GRPOTrainer(caller, reward, train_dataset=[{"prompt": HELLO}], **options))
    trainer.train()
    assert got["completions"][0][0] == calling(("rhyme", {"count": 2}), reasoning_content="Hm.")
    result = (
        '<|call|><|start|>functions.rhyme to=assistant<|channel|>commentary<|message|>"lala"<|end|><|start|>assistant'
    )
    assert result in trainer.processing_class.decode(got["completion_ids"][0])


def test_the_labels_are_what_the_model_would_write(make_sft, tiny_model):
    messages = [
        *(user("Go."), calling(("rhyme", {"count": 2}), reasoning_content="R1"), {"role": "tool", "content": "lala"}),
        *(assistant("Lala.") | {"reasoning_content": "R2"}, user("More"), assistant("No")),
    ]
    model = tiny_model(vocab=len(TOKENIZER), max_position_embeddings=2048)
    trainer = make_sft([{"messages": messages}], model, processing_class=TOKENIZER, assistant_only_loss=True)
    assert trainer.processing_class.eos_token == "<|return|>"
    analysis = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
    assert [text for text, labelled in trainer.preview().first[0] if labelled] == [
        analysis.format("R1") + HEADERS[1] + '{"count": 2}<|call|>',
        analysis.format("R2") + f"{FINAL}Lala.<|end|>",
        f"{FINAL}No<|return|>",
    ]
