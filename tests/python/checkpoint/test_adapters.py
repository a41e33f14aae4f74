"""LoRA adapters go to PEFT and come from it, and merged models go to transformers."""

import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from onefit import LLM, AutoModelForCausalLM, LoraConfig, OnefitError, PeftModel, SamplingParams, get_peft_model

IDS = list(b"The quick brown fox")
ROWS = [{"input_ids": IDS}]
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
UNEVEN = {
    "target_modules": "all-linear",
    "rank_pattern": {"k_proj": 11, r"layers\.1\..*up_proj": 2},
    "alpha_pattern": {"k_proj": 3, "down_proj": 40},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def our_scores(llm):
    [output] = llm.generate(IDS, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [position[token].logprob for position, token in zip(output.prompt_logprobs[1:], IDS[1:], strict=True)]


def their_scores(model):
    with torch.no_grad():
        logprobs = model.eval()(torch.tensor([IDS])).logits[0, :-1].log_softmax(-1)
    return pytest.approx(logprobs[range(len(IDS) - 1), IDS[1:]].tolist(), abs=1e-4)


def save_peft_adapter(base, folder, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=4, init_lora_weights=False, **options))
    model.save_pretrained(folder)
    return model


@pytest.fixture
def adapter(tiny_model, tmp_path):
    save_peft_adapter(tiny_model(), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def trained(make_sft):
    def train(model, **lora):
        trainer = make_sft(ROWS, model, peft_config=LoraConfig(**lora), learning_rate=1e-2)
        trainer.train()
        return trainer

    return train


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_peft_loads_our_adapter_and_transformers_our_merge(family, trained, tiny_model, tmp_path):
    base = tiny_model(family)
    trainer = trained(base, r=4, lora_alpha=12, target_modules="all-linear")
    scores = our_scores(trainer.llm)
    trainer.save_model(tmp_path / "adapter")
    trainer.save_merged(tmp_path / "merged")
    assert scores != their_scores(load(base))
    assert scores == their_scores(
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", attn_implementation="eager")
    )
    assert scores == their_scores(load(tmp_path / "merged"))
    assert our_scores(trainer.llm) == scores


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {"target_modules": "all-linear"}) for family in tiny.FAMILIES),
        ("llama", {}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "lora_dropout": 0.5}),
        ("llama", {"target_modules": r".*\.1\.mlp\..*_proj"}),
        ("llama", {"target_modules": PROJECTIONS, "layers_to_transform": [1], "exclude_modules": ["o_proj"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", UNEVEN | {"use_rslora": True}),
    ],
)
def test_we_load_pefts_adapter(family, options, make_llm, tiny_model, tmp_path):
    theirs = save_peft_adapter(tiny_model(family), tmp_path, **options)
    assert our_scores(make_llm(tmp_path)) == their_scores(theirs)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"target_modules": "all-linear"}, 14),
        ({"target_modules": PROJECTIONS}, 14),
        ({"target_modules": r".*\.\w+_proj"}, 14),
        ({}, 4),
        (UNEVEN, 14),
        ({"modules_to_save": ["lm_head", "norm"]}, 5),
        ({"target_modules": ["layers.0.self_attn.q_proj", "down_proj"]}, 3),
        ({"target_modules": PROJECTIONS, "layers_to_transform": 0}, 7),
        ({"target_modules": "all-linear", "exclude_modules": r".*mlp.*"}, 8),
    ],
)
def test_targets_select_what_peft_selects(options, count, tiny_model, tmp_path, capsys):
    ours = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model()), LoraConfig(**options))
    theirs = peft.get_peft_model(load(tiny_model()), peft.LoraConfig(**options))
    ours.save_pretrained(tmp_path)
    saved = {name: tensor.shape for name, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    assert saved == {name: tensor.shape for name, tensor in peft.get_peft_model_state_dict(theirs).items()}
    assert len(saved) == 2 * count

    ours.print_trainable_parameters()
    theirs.print_trainable_parameters()
    our_line, their_line = capsys.readouterr().out.splitlines()
    assert our_line == their_line


@pytest.mark.parametrize("targets", [["q_proj", "v_prj"], "q_proj", "all_linear", "(", []])
def test_a_misspelt_target_is_refused(targets, make_sft):
    with pytest.raises(OnefitError, match="target_modules"):
        make_sft(ROWS, peft_config=LoraConfig(target_modules=targets))


def test_an_adapter_on_a_tied_head_merges_into_an_untied_model(trained, make_llm, tiny_model, tmp_path):
    trainer = trained(tiny_model("llama3"), target_modules=["lm_head"])
    trainer.save_merged(tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["tie_word_embeddings"] is False
    assert our_scores(trainer.llm) == their_scores(load(tmp_path / "merged"))
    assert our_scores(make_llm(tmp_path / "merged")) == their_scores(load(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", UNEVEN),
        ("llama3", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma2", {"modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"modules_to_save": ["lm_head", "ln_f", "wpe"]}),
        ("qwen2", {"target_modules": PROJECTIONS, "modules_to_save": ["mlp"]}),
    ],
)
def test_uneven_ranks_and_whole_modules_go_to_peft_and_into_a_merge(
    family, options, trained, make_llm, tiny_model, tmp_path
):
    trainer = trained(tiny_model(family), **options)
    scores = our_scores(trainer.llm)
    trainer.save_model(tmp_path / "adapter")
    trainer.save_merged(tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["tie_word_embeddings"] is False
    assert scores == their_scores(load(tmp_path / "merged"))
    theirs = peft.PeftModel.from_pretrained(load(tiny_model(family)), tmp_path / "adapter")
    assert scores == their_scores(theirs)
    theirs.save_pretrained(tmp_path / "again", safe_serialization=False)
    assert our_scores(make_llm(tmp_path / "again")) == their_scores(theirs)


def test_a_saved_adapter_trains_on_from_where_it_was(adapter, make_sft, tiny_model):
    with pytest.raises(OnefitError, match="is_trainable=True"):
        make_sft(ROWS, PeftModel.from_pretrained(tiny_model(), adapter))
    with pytest.raises(OnefitError, match="has an adapter already"):
        make_sft(ROWS, adapter, peft_config=LoraConfig())
    trainer = make_sft(ROWS, PeftModel.from_pretrained(tiny_model(), adapter, is_trainable=True))
    trainer.train()
    theirs = peft.PeftModel.from_pretrained(load(tiny_model()), adapter)
    loss = theirs(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.item()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_handle_stands_for_the_trained_weights(make_sft, tiny_model, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model()), peft.LoraConfig())
    trainer = make_sft(ROWS, model, learning_rate=1e-2)
    trainer.train()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert our_scores(LLM(model)) == our_scores(trainer.llm) == their_scores(load(tmp_path / "merged"))
    assert our_scores(trainer.llm) != their_scores(load(tiny_model()))
    assert our_scores(make_sft(ROWS, model).llm) == their_scores(load(tmp_path / "merged"))


def test_an_adapter_for_another_model_is_refused(adapter, make_llm, tiny_model):
    for other in (tiny_model("qwen3"), tiny_model(layers=1), tiny_model(layers=3)):
        with pytest.raises(OnefitError, match=r"adapter_model\.safetensors.*lora_|lora_.*adapter_model\.safetensors"):
            make_llm(PeftModel.from_pretrained(other, adapter))


def test_a_missing_adapter_tensor_is_named(adapter, make_llm):
    tensors = load_file(adapter / "adapter_model.safetensors")
    name, _ = tensors.popitem()
    save_file(tensors, adapter / "adapter_model.safetensors")
    with pytest.raises(OnefitError, match=name):
        make_llm(adapter)


@pytest.mark.parametrize("options", [{"lora_bias": True}, {"modules_to_save": ["k_proj"]}])
def test_a_kind_of_adapter_that_is_not_built_is_refused(options, make_llm, tiny_model, tmp_path):
    save_peft_adapter(tiny_model(), tmp_path, **options)
    with pytest.raises(OnefitError, match=next(iter(options))):
        make_llm(tmp_path)


def test_an_output_folder_that_cannot_be_written_is_refused_before_training(make_sft, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OnefitError, match="file"):
        make_sft(ROWS, output_dir=tmp_path / "file" / "out")


def test_saving_over_the_base_model_keeps_it_whole(trained, make_llm, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    trainer = trained(base)
    with pytest.raises(OnefitError, match="is the base of this adapter"):
        trainer.save_merged(base)
    assert our_scores(make_llm(base)) == their_scores(load(tiny_model()))


def test_a_base_handle_is_not_mistaken_for_its_trained_adapter(trained, make_sft, tiny_model, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_model())
    trained(base)
    for use in (lambda: LLM(base), lambda: base.save_pretrained(tmp_path), lambda: make_sft(ROWS, base)):
        with pytest.raises(OnefitError, match=r"Use trainer\.model"):
            use()


def test_a_handle_follows_the_trainer_that_trains_it(make_sft, tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    first, second = (make_sft(ROWS, model, learning_rate=1e-2) for _ in range(2))
    first.train()
    model.save_pretrained(tmp_path / "saved")
    assert our_scores(first.llm) == their_scores(load(tmp_path / "saved"))
    with pytest.raises(OnefitError, match="make this trainer again"):
        second.train()


def test_an_adapter_beside_a_whole_model_is_never_passed_over(adapter, make_llm, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    theirs = save_peft_adapter(base, base)
    assert our_scores(make_llm(base)) == their_scores(theirs)
    shutil.copytree(tiny_model(), adapter, dirs_exist_ok=True)
    with pytest.raises(OnefitError, match="both a whole model and an adapter"):
        make_llm(adapter)
