"""A saved adapter acts as it does in PEFT, and one line names the parts of it that have no effect."""

import shutil
import time

import oracle
import peft
import pytest
import tiny
import torch
from editing import fields_of, tensors_of
from oracle import assert_close, make_adapter, our_logprobs, torch_logprobs, torch_model

import onefit
from onefit import AutoModelForCausalLM, BitsAndBytesConfig, LoraConfig, LoRARequest, OnefitError, PeftModel

(IDS,) = oracle.random_ids([30])
# Both backtrack without end in most engines. The second takes exponential time in any.
SLOW_PATTERNS = ["(.*)*(.*)*x", "(?=.*" * 12 + "!" + ")" * 12, "((.?){90}){90}x"]


def unused_lines(caplog):
    return [message for message in caplog.messages if "have no effect on this model" in message]


def request_logprobs(llm, adapter):
    params = onefit.SamplingParams(max_tokens=1, prompt_logprobs=0)
    return oracle.prompt_logprobs(llm.generate([IDS], params, lora_request=LoRARequest("a", 1, adapter))[0])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"target_modules": ["q_proj", "c_attn"]}, 'target_modules "c_attn"'),
        ({"alpha_pattern": {"q_proj": 30, "w_prj": 2}}, 'alpha_pattern "w_prj"'),
        ({"rank_pattern": {"^q_proj": 2}}, 'rank_pattern "^q_proj"'),
        ({"modules_to_save": ["classifier"]}, 'modules_to_save "classifier"'),
        ({"target_modules": ["q_proj"], "exclude_modules": ["fc1"]}, 'exclude_modules "fc1"'),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1, 7]}, 'layers_to_transform "7"'),
    ],
)
def test_a_name_that_matches_nothing_is_named(options, named, tiny_model, make_llm, tmp_path, caplog):
    adapter = make_adapter(tiny_model(), tmp_path, **options)
    expected = torch_logprobs(torch_model(tiny_model(), adapter), IDS)
    assert_close(our_logprobs(make_llm(adapter), IDS), expected)
    llm = make_llm(enable_lora=True)
    for _ in range(2):
        assert_close(request_logprobs(llm, adapter), expected)
    assert unused_lines(caplog) == [f"These parts of the adapter have no effect on this model: {named}."] * 2


def test_a_new_adapters_idle_pattern_is_named_too(make_sft, caplog):
    make_sft([{"input_ids": IDS}], peft_config=LoraConfig(rank_pattern={"k_proj": 2}))
    (line,) = unused_lines(caplog)
    assert 'rank_pattern "k_proj"' in line


def test_the_first_pattern_in_the_file_counts(tiny_model, make_llm, tmp_path):
    adapter = make_adapter(tiny_model(), tmp_path)
    with fields_of(adapter / "adapter_config.json") as config:
        config["alpha_pattern"] = {"v_proj": 40, ".*_proj": 2}
    assert_close(our_logprobs(make_llm(adapter), IDS), torch_logprobs(torch_model(tiny_model(), adapter), IDS))


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "target_modules": "all-linear"},
        {"target_modules": ["q_proj", "lm_head", "model.layers.1.mlp.up_proj"], "layers_to_transform": [0]},
        {"target_modules": r"(?!.*layers\.0)(.*)*_proj", "rank_pattern": {r"^model\..*v_proj": 3}},
    ],
)
def test_trainable_parameters_are_counted_as_in_peft(options, tiny_model, capsys):
    onefit.get_peft_model(tiny_model(), LoraConfig(**options)).print_trainable_parameters()
    if isinstance(targets := options["target_modules"], str):  # The same modules, without the backtracking.
        options = options | {"target_modules": targets.replace("(.*)*", ".*")}
    peft.get_peft_model(torch_model(tiny_model()), peft.LoraConfig(**options)).print_trainable_parameters()
    ours, theirs = capsys.readouterr().out.splitlines()
    assert ours == theirs


def test_a_copy_of_the_head_must_be_that_of_the_base(tiny_model, make_llm, tmp_path):
    adapter = make_adapter(tiny_model(), tmp_path, ["lm_head"])
    expected = torch_logprobs(torch_model(tiny_model(), adapter), IDS)
    name = "base_model.model.lm_head.base_layer.weight"
    for dtype in (torch.float16, torch.bfloat16):
        with tensors_of(adapter) as tensors:
            tensors[name] = tensors[name].to(dtype)
        assert_close(our_logprobs(make_llm(adapter), IDS), expected)
    with tensors_of(adapter) as tensors:
        tensors[name][258] += 0.1
    with pytest.raises(OnefitError, match="differs from the head of this base"):
        make_llm(adapter)
    with pytest.raises(OnefitError, match="differs from the head of this base"):
        request_logprobs(make_llm(enable_lora=True), adapter)


@pytest.fixture(scope="module")
def multimodal(tiny_model, tmp_path_factory):
    """A Gemma 3 with a vision tower, whose text model is the tiny one."""
    return tiny.make_wrapper(tmp_path_factory.mktemp("multimodal"), tiny_model("gemma3"), "gemma3")


def test_an_adapter_that_also_adapts_the_vision_tower(multimodal, make_llm, tmp_path, caplog):
    adapter = make_adapter(multimodal, tmp_path / "adapter", modules_to_save=["multi_modal_projector"])
    expected = torch_logprobs(torch_model(multimodal, adapter), IDS)
    assert_close(our_logprobs(make_llm(adapter), IDS), expected)
    (line,) = unused_lines(caplog)
    tower = [name for name in oracle.saved_weights(adapter) if "language_model" not in name]
    assert f"{len(tower)} tensors outside the text model" in line
    AutoModelForCausalLM.from_pretrained(adapter).save_pretrained(tmp_path / "again")
    assert_close(torch_logprobs(torch_model(multimodal, tmp_path / "again"), IDS), expected)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model.", "language_model.model."])
def test_names_with_and_without_language_model(prefix, multimodal, tiny_model, make_llm, tmp_path, caplog):
    def settings(start):
        return {
            "target_modules": rf"{start}layers\.\d\.mlp\.\w+_proj",
            "alpha_pattern": {f"^{start}layers.1.mlp.up_proj": 30},
            "modules_to_save": [f"{start}norm"],
        }

    text = tiny_model("gemma3")
    adapter = make_adapter(text, tmp_path, **settings("model."))
    expected = torch_logprobs(torch_model(text, adapter), IDS)
    with fields_of(adapter / "adapter_config.json") as config, tensors_of(adapter) as tensors:
        config |= settings(prefix)
        for name in list(tensors):
            tensors[name.replace("base_model.model.model.", f"base_model.model.{prefix}")] = tensors.pop(name)
    for base in (text, multimodal):
        assert_close(our_logprobs(make_llm(PeftModel.from_pretrained(base, adapter)), IDS), expected)
        assert_close(request_logprobs(make_llm(base, enable_lora=True), adapter), expected)
    assert not unused_lines(caplog)


@pytest.mark.parametrize("pattern", SLOW_PATTERNS)
def test_no_pattern_takes_long(pattern, tiny_model, make_llm, tmp_path):
    adapter = make_adapter(tiny_model(), tmp_path)
    with fields_of(adapter / "adapter_config.json") as config:
        config["target_modules"] = pattern
    start = time.process_time()
    with pytest.raises(OnefitError, match="target_modules"):
        make_llm(adapter)
    skipping = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=[pattern])
    for option, value in (
        ("exclude_modules", pattern),
        ("rank_pattern", {pattern: 2}),
        ("alpha_pattern", {pattern: 2}),
    ):
        try:
            make_llm(onefit.get_peft_model(tiny_model(), LoraConfig(**{option: value})), quantization_config=skipping)
        except OnefitError as error:
            assert "list of names" in str(error)
    assert time.process_time() - start < 10


def test_a_start_that_leaves_b_random_is_refused():
    for value in (False, None):
        with pytest.raises(OnefitError, match="init_lora_weights"):
            LoraConfig.adopt(peft.LoraConfig(init_lora_weights=value))


def test_an_adapter_in_the_bases_folder_is_not_passed_over(tiny_model, make_llm, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    adapter = make_adapter(base, tmp_path / "adapter")
    make_adapter(base, base)
    with pytest.raises(OnefitError, match="has an adapter already"):
        make_llm(adapter)


def test_a_scripts_own_config_json_may_lie_beside_an_adapter(tiny_model, make_llm, tmp_path):
    adapter = make_adapter(tiny_model(), tmp_path)
    (adapter / "config.json").write_text('{"learning_rate": 0.1}')
    assert_close(our_logprobs(make_llm(adapter), IDS), torch_logprobs(torch_model(tiny_model(), adapter), IDS))


def test_the_remedy_for_a_live_peft_model_keeps_its_adapter(tiny_model, make_sft, tmp_path):
    live = torch_model(tiny_model(), make_adapter(tiny_model(), tmp_path / "first"))
    with pytest.raises(OnefitError, match=r"Write its adapter with save_pretrained\(folder\)") as refusal:
        make_sft([{"input_ids": IDS}], live)
    live.save_pretrained(tmp_path / "folder")
    remedy = str(refusal.value).partition("and pass ")[2].partition(". For a new")[0]
    handle = eval(remedy, {"onefit": onefit, "folder": tmp_path / "folder"})
    assert handle.num_parameters(only_trainable=True) == live.get_nb_trainable_parameters()[0]
    trainer = make_sft([{"input_ids": IDS}], handle, max_model_len=64)
    assert_close(our_logprobs(trainer.llm, IDS), torch_logprobs(live, IDS))
