"""What a family's chat template writes is read back, and whatever a constraint lets through fits the tool's schema."""

import json
import random

import jsonschema
import pytest
import trl.chat_template_utils
from chat_formats import calling, tokenizer_of
from messages import user

from onefit import OnefitError
from onefit.data.chat import Template
from onefit.inference.output_parser import OutputFormat, OutputParser
from onefit.inference.response_template import ReplyFormat
from onefit.inference.structured import GrammarCompiler, Reasoning
from onefit.server.tool_calls import CallConstraints
from onefit.trainers.replies import ReplyReader

XML = ["qwen3_5_think", "qwen3_6", "qwen3_8"]
NOTATIONS = ["qwen3_8", "gemma4_v5", "lfm2_v2", "olmo3"]
FAMILIES = [*XML, "gemma4", "gemma4_v5", "lfm2", "lfm2_v2", "lfm2_2_5", "olmo3", "ministral3", "granite3"]
REASONS = {*XML, "gemma4", "gemma4_v5", "lfm2_2_5", "ministral3"}


def described(**properties):
    return {"type": "object", "properties": properties}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
EDIT = described(
    code=STRING,
    count=INTEGER,
    digits=STRING,
    dry={"type": "boolean"},
    lines={"type": "array", "items": described(at=INTEGER, text=STRING)},
    note={"anyOf": [STRING, {"type": "null"}]},
    ratio={"type": "number"},
)
TOOLS = {
    "fs.edit-file": {"name": "fs.edit-file", "parameters": EDIT},
    "now": {"name": "now", "parameters": described()},
}
CODE = (
    "\n  if a < b:\n\tsay(\"it's\", r'\\d', {é: [1]})  # </parameter> </tool_call> <tool_call|> </function_calls>\n\n"
)
ARGUMENTS = {"code": CODE, "count": -3, "digits": "007", "dry": False, "lines": [{"at": 1, "text": "a, b: }"}]}
CALLS = [("fs.edit-file", ARGUMENTS | {"note": None, "ratio": 1e-07}), ("now", {}), ("fs.edit-file", {"digits": "3"})]


def written(name, message):
    """The prompt, and the reply's text up to the token that ends it."""
    template = Template(tokenizer_of(name))
    prompt, whole = template.prompt([user("Go.")]), template.render([user("Go."), message])
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).rstrip("\n")
    return prompt, reply.removesuffix(template.tokenizer.eos_token).removesuffix("<|tool_response>")


def read(form, pieces, **options):
    """The reasoning, the content, and each call's name and arguments as the text that a client gets."""
    parser, texts, calls = OutputParser(form, **options), {"reasoning_content": "", "content": ""}, []
    for index, piece in enumerate(pieces, 1):
        for kind, value in parser.add(piece, last=index == len(pieces)):
            if kind == "tool_calls":
                calls.append((value["name"], json.dumps(value["arguments"], ensure_ascii=False)))
            elif kind == "call_name":
                calls.append((value, ""))
            elif kind == "call_arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + value)
            else:
                texts[kind] += value
    return *texts.values(), calls


def format_of(name, prompt="", own=None, tools=TOOLS):
    tokenizer = tokenizer_of(name)
    tokenizer.response_template = own
    return ReplyReader(Template(tokenizer)).output_format(prompt, tools)


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_read_back_however_it_is_cut_up(name):
    reasoning = "Try <tool_call> later." if name in REASONS else ""
    prompt, reply = written(name, calling(*CALLS, content="One moment.", reasoning_content=reasoning))
    form = format_of(name, prompt)
    expected = (reasoning, "One moment.", [(tool, json.dumps(each, ensure_ascii=False)) for tool, each in CALLS])
    for size in (1, 7, len(reply)):
        pieces = [reply[start : start + size] for start in range(0, len(reply), size)]
        assert read(form, pieces) == read(form, pieces, streams_calls=True) == expected


@pytest.mark.parametrize(
    ("name", "own"), [("qwen3_5_think", "qwen3_5"), ("gemma4_v5", "gemma4"), ("lfm2_2_5", "lfm2_2_5")]
)
def test_a_plain_reply_is_read_as_transformers_reads_it_and_a_hard_one_in_spite_of_its_template(name, own):
    tokenizer = tokenizer_of(name)
    tokenizer.response_template = own = getattr(trl.chat_template_utils, f"{own}_template")
    tools = [{"type": "function", "function": {"name": "edit", "parameters": EDIT}}]
    prompt, reply = written(name, calling(("edit", {"code": "a b", "count": 3}), reasoning_content="Hm."))
    theirs = tokenizer.parse_response(reply, prefix=prompt, tools=tools)
    for template in (None, own):
        ours = format_of(name, prompt, template, {"edit": tools[0]["function"]}).parse(reply)
        assert (ours["tool_calls"], ours["reasoning_content"]) == (theirs["tool_calls"], "Hm.")
    prompt, reply = written(name, calling(*CALLS))
    assert format_of(name, prompt, own).parse(reply)["tool_calls"] == calling(*CALLS)["tool_calls"]


@pytest.mark.parametrize("name", ["qwen3_8", "gemma4_v5"])
def test_a_long_string_streams_and_a_cut_call_has_it_so_far(name):
    prompt, reply = written(name, calling(("fs.edit-file", {"code": "word " * 40})))
    form, cut = format_of(name, prompt), reply[: reply.index("word") + 150]
    parser = OutputParser(form, streams_calls=True)
    sent = "".join(value for kind, value in parser.add(cut, last=False) if kind == "call_arguments")
    assert sent.startswith('{"code": "' + "word " * 24)
    assert read(form, [cut], streams_calls=True) == ("", "", [("fs.edit-file", '{"code": "' + "word " * 30)])
    _, content, calls = read(form, [cut])
    assert content.endswith("word " * 30) and not calls


def in_xml(*parameters):
    members = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in parameters)
    return f"<tool_call>\n<function=fs.edit-file>\n{members}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("qwen3_8", in_xml(("digits", "null"), ("code", "")), {"digits": "null", "code": ""}),
        (
            "qwen3_8",
            in_xml(("count", "many"), ("note", "12"), ("ratio", "NaN")),
            {"count": "many", "note": "12", "ratio": "NaN"},
        ),
        ("qwen3_8", in_xml(("unlisted", "[1, 2]"), ("other", "a")), {"unlisted": [1, 2], "other": "a"}),
        ("qwen3_8", in_xml(("code", "a"), ("count", "1"), ("code", "b")), {"code": "b", "count": 1}),
        ("qwen3_8", '<tool_call>{"name": "fs.edit-file", "arguments": {"count": 1}}</tool_call>', {"count": 1}),
        (
            "qwen3_8",
            "<tool_call><function=fs.edit-file><parameter=code>a</parameter></function></tool_call>",
            {"code": "a"},
        ),
        (
            "gemma4",
            '<|tool_call>call:fs.edit-file{ count : 1, <|"|>a b<|"|>:"c"}<tool_call|>',
            {"count": 1, "a b": "c"},
        ),
        (
            "lfm2",
            '<|tool_call_start|>[fs.edit-file(code="a\\x41", lines=(1, None))]<|tool_call_end|>',
            {"code": "aA", "lines": [1, None]},
        ),
        (
            "gemma4",
            '<|tool_call>call:fs.edit-file{og:title:<|"|>a:b<|"|>,slots:{10:30:1,http://a/b:[2],c::null}}<tool_call|>',
            {"og:title": "a:b", "slots": {"10:30": 1, "http://a/b": [2], "c:": None}},
        ),
        ("olmo3", "<function_calls>fs.edit-file(a=.5, b=-1.)</function_calls>", {"a": 0.5, "b": -1.0}),
        (
            "olmo3",
            """<function_calls>fs.edit-file(a=\"\"\"x\n"y" </function_calls>\"\"\", b='''it's''', c="")"""
            "</function_calls>",
            {"a": 'x\n"y" </function_calls>', "b": "it's", "c": ""},
        ),
    ],
)
def test_other_ways_to_write_a_call(name, text, arguments):
    form = format_of(name)
    for streams in (False, True):
        reasoning, content, [(tool, found)] = read(form, list(text), streams_calls=streams)
        assert (reasoning, content, tool, json.loads(found)) == ("", "", "fs.edit-file", arguments)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_8", "<tool_call>\nnow\n</tool_call>"),
        ("qwen3_8", "<tool_call>\n<function=now>\n<parameter=a>\n1\n</function>\n</tool_call> So."),
        ("gemma4", "<|tool_call>call:now{a:b c}<tool_call|>"),
        ("gemma4", "<|tool_call>call:now{a:1 b:2}<tool_call|>"),
        ("gemma4", "<|tool_call>call:now" + "{a:" * 2000 + "<tool_call|>"),
        ("olmo3", "<function_calls>now(1)</function_calls>"),
        ("olmo3", "<function_calls>now(a=open('f'))</function_calls>"),
        ("olmo3", "<function_calls>now(a=1e999)</function_calls>"),
        ("olmo3", "<function_calls></function_calls>"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_no_call_stays_content(name, text):
    assert read(format_of(name), [text], skip_special_tokens=False) == ("", text, [])


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("<response></response>", "<think>Hm.</think><response>Yes.</response>"),
        ("Here is my response:", "Here is my thought process:\nHm.\n\nHere is my response:\nYes."),
    ],
)
def test_granites_reasoning(template, text):
    form = OutputFormat(ReplyFormat.find(template), {}, tools={})
    assert read(form, list(text)) == ("Hm.", "Yes.", [])


def closed(**properties):
    return described(**properties) | {"required": list(properties)[:-1], "additionalProperties": False}


TREE = {"$defs": {"Node": closed(size=INTEGER, next={"$ref": "#/$defs/Node"})}}
SCHEMAS = [
    EDIT | {"additionalProperties": False},
    closed(a={"enum": ["1", "x y"]}, ab=INTEGER | {"minimum": 5}, c={"type": ["boolean", "null"]}, d=STRING),
    closed(short=STRING | {"minLength": 2, "maxLength": 4}, either={"type": ["string", "null"]}, free={}),
    closed(word=STRING | {"pattern": "^[a-c]{3}$"}, mixed={"type": ["string", "integer"]}, last=INTEGER),
    closed(root={"$ref": "#/$defs/Node"}, few={"type": "array", "items": STRING, "maxItems": 2}) | TREE,
    closed(**{"a b": INTEGER, "c": STRING}),
    {"type": "object"},
]


def walk(tokenizer, token_filter, chance):
    """A text that the constraint lets through. Now and then it is steered towards an end."""
    endings = ["\n</parameter>", "\n</function>", '<|"|>', '"', "'", "}", "]", ")", ">", ":", "="]
    spelt = [tokenizer.encode(each, add_special_tokens=False) for each in endings]
    tokens, planned, mask = [], [], token_filter(None)
    while len(tokens) < 1500:
        if not (planned and mask.allows(planned[0])):
            allowed = [token for token in range(len(tokenizer)) if mask.allows(token)]
            if tokenizer.eos_token_id in allowed:
                return tokenizer.decode(tokens)
            assert allowed, tokenizer.decode(tokens)
            ways = [each for each in spelt if each[0] in allowed]
            # Whole characters, and no exponent, which might pass a float's range.
            plain = [
                token for token in allowed if not 128 <= token < 256 and token not in (ord("e"), ord("E"))
            ] or allowed
            planned = list(chance.choice(ways)) if ways and chance.random() < 0.3 else [chance.choice(plain)]
        tokens.append(planned.pop(0))
        mask = token_filter(tokens[-1])
    return None


@pytest.mark.parametrize("name", NOTATIONS)
def test_any_forced_call_fits_its_schema(name):
    tokenizer, chance = tokenizer_of(name), random.Random(0)
    compiler, form = GrammarCompiler(tokenizer), ReplyFormat.find(tokenizer.chat_template)
    for schema in SCHEMAS:
        tools = {tool: {"name": tool, "parameters": schema} for tool in ("f", "f-2")}
        start, reader = (
            compiler.compile(CallConstraints(tokenizer).forced(tools, form)),
            OutputFormat(form, {}, tools=tools),
        )
        texts = list(filter(None, (walk(tokenizer, start(), chance) for _ in range(3))))
        assert texts
        for text in texts:
            reasoning, content, calls = read(reader, [text], streams_calls=True)
            assert (reasoning, content, len(calls)) == ("", "", 1), text
            assert calls == read(reader, [text])[2], text
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(calls[0][1])), text


def accepts(tokenizer, start, text):
    token_filter = start()
    mask = token_filter(None)
    for token in tokenizer.encode(text, add_special_tokens=False):
        if not mask.allows(token):
            return False
        mask = token_filter(token)
    return mask.allows(tokenizer.eos_token_id)


@pytest.mark.parametrize("name", FAMILIES)
def test_constraints_let_the_models_own_calls_through_and_no_wrong_one(name):
    tokenizer = tokenizer_of(name)
    compiler, constraints = GrammarCompiler(tokenizer), CallConstraints(tokenizer)
    form = ReplyFormat.find(tokenizer.chat_template)
    tools = {tool: function | {"strict": True} for tool, function in TOOLS.items()}
    right = ("fs.edit-file", ARGUMENTS | {"code": "  a < b\n" * (name != "lfm2_2_5"), "lines": []})
    thought = {"reasoning_content": "Hm."} if name in REASONS else {}
    reasoning = Reasoning(form.tags, begun=name in XML) if thought else None
    strict = compiler.compile(constraints.strict(tools, form))
    either = compiler.compile(constraints.calls_or_answer(tools, form, {"json_object": True}), reasoning)

    def allowed(start, *calls, **fields):
        return accepts(tokenizer, start, written(name, calling(*calls, **thought, **fields))[1])

    assert allowed(strict, right, ("now", {}), content="So.") and allowed(either, right, ("now", {}))
    for wrong in (("fs.edit-file", {"count": "many"}), ("other", {})):
        assert not allowed(strict, wrong) and not allowed(either, wrong)
    assert accepts(tokenizer, strict, "No call.")
    closing = form.tags.close if name in XML else ""
    assert accepts(tokenizer, either, closing + '{"a": 1}') and not accepts(tokenizer, either, closing + "No call.")
    if form.notation:
        forced = compiler.compile(constraints.forced(tools, form), reasoning)
        assert allowed(forced, right) and not allowed(forced, right, right)


@pytest.mark.parametrize(
    "constraint", [{"regex": "((a{1000}){1000}){1000}"}, {"json": STRING | {"pattern": "(a{999}b){999}"}}]
)
def test_a_pattern_of_huge_repeats_is_refused_before_it_is_compiled(constraint):
    compiler = GrammarCompiler(tokenizer_of("olmo3"))
    with pytest.raises(OnefitError, match="more than 100,000 times"):
        compiler.compile(constraint)
    compiler.compile({"regex": r"\x{2000}{100}[{9999}]{100}(a{0,900}){900}"})
