"""All that a request holds is used as it was meant, or refused with the cause and a remedy."""

import json
import math

import numpy as np
import oracle
import pytest
import tiny
from serving import HELLO
from tokenizers import processors

from onefit import LoRARequest, OnefitError, SamplingParams
from onefit.config.llm import LLMConfig
from onefit.config.server import ServerConfig

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "now"}}]
NO_TOOLS = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}Me:"


def refusal(answer):
    assert answer.status_code == 400, answer.text
    return answer.json()["error"]


def test_tools_are_refused_under_a_template_that_writes_none(make_llm, serve):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = NO_TOOLS
    llm = make_llm(tokenizer=tokenizer)
    client = serve(llm)
    with pytest.raises(OnefitError, match="tools"):
        llm.chat(HELLO, tools=TOOLS)
    for path in (CHAT, "/tokenize"):
        assert refusal(client.post(path, messages=HELLO, tools=TOOLS))["param"] == "tools"
    assert client.post(CHAT, messages=HELLO, tools=[], max_tokens=1).is_success


def test_a_prompt_has_one_start_token(make_llm, serve):
    tokenizer = tiny.make_tokenizer()
    tokenizer.bos_token = tiny.START
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{tiny.START} $A", special_tokens=[(tiny.START, tiny.START_ID)]
    )
    llm, prompts = make_llm(tokenizer=tokenizer), ["a", f"{tiny.START}a"]
    client = serve(llm)
    assert [each.prompt_token_ids for each in llm.generate(prompts)] == [[tiny.START_ID, 97]] * 2
    assert client.complete(prompt=prompts).json()["usage"]["prompt_tokens"] == 4
    assert client.post("/tokenize", prompt=prompts[1]).json()["tokens"] == [tiny.START_ID, 97]


@pytest.fixture
def adapter(tiny_model, tmp_path):
    """Saves one with a tokenizer that has these settings."""

    def make(name, **settings):
        folder, tokenizer = oracle.make_adapter(tiny_model(), tmp_path / name), tiny.make_tokenizer()
        tokenizer.add_special_tokens({"eos_token": settings.pop("eos_token", tiny.END)})
        tokenizer.chat_template = settings.pop("chat_template", tiny.CHAT_TEMPLATE)
        tokenizer.save_pretrained(folder)
        return folder, tokenizer

    return make


def test_an_adapter_chats_under_its_own_template_and_stops_at_its_own_end(
    adapter, make_llm, serve, tiny_model, tmp_path
):
    own, tokenizer = adapter("own", chat_template=NO_TOOLS, eos_token=tiny.PAD)
    (tmp_path / "server.jinja").write_text("{{ messages[0].content }}!")
    modules = {"own": str(own), "plain": str(adapter("plain")[0])}
    llm = make_llm(enable_lora=True)
    client = serve(llm, lora_modules=modules, chat_template=str(tmp_path / "server.jinja"))
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert tiny.PAD_ID in prompt
    rendered = [
        client.post("/tokenize", messages=HELLO, model=name).json()["tokens"] for name in ("own", "plain", "base")
    ]
    assert rendered == [prompt, list(b"Hello!"), list(b"Hello!")]

    ask = {"messages": HELLO, "model": "own", "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    expected = oracle.torch_greedy(oracle.torch_model(tiny_model(), own), prompt)
    assert client.post(CHAT, **ask, ignore_eos=True).json()["choices"][0]["token_ids"] == expected
    (ended,) = client.post(CHAT, **ask, logit_bias={tiny.PAD_ID: 100}).json()["choices"]
    assert (ended["token_ids"], ended["finish_reason"]) == ([tiny.PAD_ID], "stop")

    params, requests = SamplingParams(logit_bias={tiny.PAD_ID: 100}), [LoRARequest("own", 1, own), None]
    with_own, without = llm.chat([HELLO, HELLO], params, lora_request=requests)
    assert (with_own.prompt_token_ids, with_own.outputs[0].token_ids) == (prompt, [tiny.PAD_ID])
    assert (without.prompt.startswith(tiny.START), len(without.outputs[0].token_ids)) == (True, 16)


@pytest.mark.parametrize("as_file", [False, True])
def test_the_template_of_an_llm_serves_where_no_other_is_given(adapter, make_llm, serve, tmp_path, as_file):
    (path := tmp_path / "llm.jinja").write_text("{{ messages[0].content }}!")
    llm = make_llm(chat_template=path if as_file else path.read_text(), enable_lora=True)
    own = LoRARequest("own", 1, adapter("own", chat_template="{{ messages[0].content }}#")[0])
    for options, prompt in (({}, "Hello!"), ({"chat_template": "{{ 1 }}"}, "1"), ({"lora_request": own}, "Hello#")):
        assert llm.chat(HELLO, SamplingParams(max_tokens=1), **options)[0].prompt == prompt
    assert llm.get_tokenizer().chat_template == tiny.CHAT_TEMPLATE
    client = serve(llm, **{} if as_file else {"chat_template": "{{ messages[0].content }}?"})
    assert bytes(client.post("/tokenize", messages=HELLO).json()["tokens"]) == (b"Hello!" if as_file else b"Hello?")
    with pytest.raises(OnefitError, match="Cannot read chat_template"):
        make_llm(chat_template=tmp_path / "none.jinja")


def test_an_adapters_template_with_a_token_that_the_base_lacks_is_refused(adapter, make_llm):
    folder, _ = adapter("new", chat_template=NO_TOOLS, eos_token="<|done|>")
    with pytest.raises(OnefitError, match=r"<\|done\|>.*as the tokenizer"):
        make_llm(enable_lora=True).chat(HELLO, lora_request=LoRARequest("new", 1, folder))


def test_each_remedy_works(make_llm, serve):
    client = serve(make_llm())
    for wrong, words, right in (
        ({"guided_choice": ["a"]}, 'structured_outputs={"choice"', {"structured_outputs": {"choice": ["a"]}}),
        ({"stop_strings": ["a"]}, "Use stop.", {"stop": ["a"]}),
        (
            {"reasoning": {"effort": "low"}},
            "chat_template_kwargs",
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
    ):
        error = refusal(client.post(CHAT, messages=HELLO, **wrong))
        assert (error["param"], words in error["message"]) == (*wrong, True), error
        assert client.post(CHAT, messages=HELLO, max_tokens=2, **right).is_success


def test_bad_input_is_a_400_that_names_its_cause(make_llm, serve, tmp_path):
    (tmp_path / "zero.jinja").write_text("{{ 1 // 0 }}")
    llm = make_llm(enable_lora=True)
    client = serve(llm, chat_template=str(tmp_path / "zero.jinja"), allow_runtime_lora_updating=True)
    for path, fields, param, words in (
        (CHAT, {"messages": HELLO}, "messages", "by zero"),
        (CHAT, {"messages": HELLO, "tools": TOOLS * 2}, "tools", "Rename one"),
        ("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": "~nobody-at-all/x"}, "lora_path", "not a folder"),
        ("/v1/completions", {"prompt": "a", "temperature": math.nan}, "temperature", "a finite number"),
        ("/v1/completions", {"prompt": None}, "prompt", "must be text"),
        ("/v1/completions", {"prompt": ["a", None]}, "prompt", "must be text"),
        ("/v1/completions", {"prompt": "a", "allowed_token_ids": []}, "allowed_token_ids", "no token"),
    ):
        error = refusal(client.post(path, **fields))
        assert (error["param"], words in error["message"]) == (param, True), error
    for prompts in (None, ["a", None], {"prompt": None}):
        with pytest.raises(OnefitError, match=r"prompt .*must be .*NoneType"):
            llm.generate(prompts)
    with pytest.raises(OnefitError, match=r"temperature=nan.*a finite number"):
        SamplingParams(temperature=math.nan)
    with pytest.raises(OnefitError, match="Cannot read chat_template"):
        ServerConfig(chat_template="~nobody-at-all/x").template()


def test_stop_token_ids_may_be_an_array(make_llm):
    params = SamplingParams(stop_token_ids=np.array([97, 98]), logit_bias={98: 100})
    (completion,) = make_llm().generate("a", params)[0].outputs
    assert (completion.token_ids, completion.stop_reason) == ([98], 98)


def test_options_that_could_change_the_answer_are_honoured_or_refused(make_llm, serve, tmp_path):
    with pytest.raises(OnefitError, match=r"tool_call_parser='pythonic'.*hermes"):
        ServerConfig(tool_call_parser="pythonic")
    tokenizer, answer = tiny.make_tokenizer(), '{"name": "now"}'
    tokenizer.add_tokens([answer])
    client = serve(
        make_llm(tiny.make_scripted_model(tmp_path, tokenizer, ["Ċ", answer, tiny.END])), tool_call_parser="hermes"
    )
    assert client.complete(prompt="a", request_id="mine").json()["id"] == "cmpl-mine"
    # An answer that was asked for in JSON is no call, whatever it looks like.
    ask = {"messages": HELLO, "tools": TOOLS, "temperature": 0, "response_format": {"type": "json_object"}}
    assert json.loads(client.post(CHAT, **ask).json()["choices"][0]["message"]["content"]) == {"name": "now"}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (SamplingParams, "guided_decoding"),
        (LLMConfig, "max_seq_len_to_capture"),
        (LLMConfig, "swap_space"),
        (ServerConfig, "disable_log_requests"),
    ],
)
def test_options_that_vllm_no_longer_has_are_unknown(config, name):
    with pytest.raises(OnefitError, match=f"has no option {name}"):
        config(**{name: None})
