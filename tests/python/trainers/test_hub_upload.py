"""push_to_hub, against a mock with the signatures of the hub's client."""

from unittest import mock

import huggingface_hub
import oracle
import pytest
import tokenizers
from huggingface_hub.utils import filter_repo_objects

import onefit

ROWS = oracle.random_rows([5, 9])
UPLOADS = [{"push_to_hub": True}, {"report_to": "trackio", "trackio_space_id": "me/runs"}]


@pytest.fixture
def hub(monkeypatch):
    """`sent` has the files of each commit."""
    client = mock.create_autospec(huggingface_hub.HfApi)
    api = client.return_value
    api.sent = []

    def upload(*, folder_path, allow_patterns, **_):
        names = [str(path.relative_to(folder_path)) for path in folder_path.rglob("*") if path.is_file()]
        api.sent.append(set(filter_repo_objects(names, allow_patterns=allow_patterns)))
        return mock.Mock(commit_url="a commit")

    api.upload_folder.side_effect = upload
    api.create_repo.return_value.repo_id = "someone/tuned"
    api.file_exists.return_value = False
    monkeypatch.setattr(huggingface_hub, "HfApi", client)
    return api


@pytest.mark.parametrize(("strategy", "commits"), [("every_save", 4), ("end", 2)])
def test_only_the_model_is_sent(make_sft, hub, tmp_path, strategy, commits):
    options = {"push_to_hub": True, "hub_model_id": "tuned", "hub_private_repo": True, "hub_token": "hf_secret"}
    trainer = make_sft(ROWS, peft_config=onefit.LoraConfig(), save_steps=1, hub_strategy=strategy, **options)
    trainer.processing_class.chat_template = {"default": "a", "tool_use": "b"}
    for name in ("train.json", "credentials.json", "README.md", "embeddings.safetensors"):
        (tmp_path / "out" / name).write_text("{}")
    trainer.save_metrics("eval", trainer.train().metrics)
    trainer.save_model()
    assert trainer.push_to_hub(dataset_name="rows") == "a commit"
    hub.create_repo.assert_called_with("tuned", private=True, exist_ok=True)
    tokenizer = {
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    }
    assert hub.sent == [{"adapter_config.json", "adapter_model.safetensors", *tokenizer}] * commits
    assert "hf_secret" not in repr(trainer.args) + (tmp_path / "out" / "report.html").read_text()


def sent_card(hub):
    assert hub.upload_file.call_args.kwargs["path_in_repo"] == "README.md"
    return huggingface_hub.ModelCard(hub.upload_file.call_args.kwargs["path_or_fileobj"].decode())


def test_a_push_brings_a_card_that_names_no_path(make_sft, hub, tiny_model, tmp_path):
    trainer = make_sft(ROWS, peft_config=onefit.LoraConfig(), hub_model_id="tuned", hub_token="hf_secret")
    trainer.train()
    trainer.push_to_hub(model_name="<b>x</b>\n# y", dataset_name="someone/rows", tags="a: b")
    card = sent_card(hub)
    assert (card.data.library_name, card.data.datasets, card.data.base_model) == ("peft", ["someone/rows"], None)
    assert card.data.tags == ["onefit", "generated_from_trainer", "a: b"]
    assert f"from_pretrained('{trainer.hub_model_id}')" in card.text and trainer.hub_model_id == "someone/tuned"
    assert "| steps | 2 |" in card.text and "\n# \\<b\\>x\\</b\\> \\# y\n" in card.text
    trainer.push_to_hub(dataset_name=str(tmp_path))
    assert not any(text in str(sent_card(hub)) for text in (str(tmp_path), str(tiny_model()), "hf_secret"))


def test_only_a_card_of_ours_is_replaced(make_sft, hub, tmp_path):
    trainer, card = make_sft(ROWS), tmp_path / "out" / "README.md"
    hub.file_exists.return_value, hub.hf_hub_download.return_value = True, card
    trainer.create_model_card()
    trainer.create_model_card("Second")
    assert "# Second" in card.read_text()
    trainer.push_to_hub()
    card.write_text("My own words")
    trainer.push_to_hub()
    assert hub.upload_file.call_count == 1
    with pytest.raises(onefit.OnefitError, match="Move it away"):
        trainer.create_model_card()
    assert card.read_text() == "My own words"


def test_a_handle_pushes_its_adapter_or_its_merged_model(hub, tiny_model):
    model = onefit.get_peft_model(tiny_model(), onefit.LoraConfig())
    model.name_or_path = "someone/base"
    assert model.push_to_hub("tuned", private=True, revision="next") == "a commit"
    hub.create_repo.assert_called_with("tuned", private=True, exist_ok=True)
    assert hub.upload_folder.call_args.kwargs["revision"] == hub.upload_file.call_args.kwargs["revision"] == "next"
    model.merge_and_unload(safe_merge=True).push_to_hub("tuned", max_shard_size="2GB")
    assert "adapter_model.safetensors" in hub.sent[0] and "model.safetensors" in hub.sent[1]
    assert (sent_card(hub).data.library_name, sent_card(hub).data.base_model) == ("transformers", "someone/base")


def test_what_a_callback_adds_to_a_checkpoint_stays_here(make_sft, hub):
    class Dump(onefit.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (args.output_folder / f"checkpoint-{state.global_step}" / "samples.json").write_text("[]")

    make_sft(ROWS, push_to_hub=True, callbacks=[Dump]).train()
    tokenizer = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert hub.sent == [{"config.json", "generation_config.json", "model.safetensors", *tokenizer}]
    assert "model.safetensors.index.json" in hub.upload_folder.call_args.kwargs["delete_patterns"]


@pytest.mark.parametrize("options", UPLOADS)
def test_nothing_private_goes_to_a_repository_that_is_public_already(make_sft, hub, options):
    hub.repo_info.return_value.private = False
    with pytest.raises(onefit.OnefitError, match="exists and is public"):
        make_sft(ROWS, hub_private_repo=True, **options).train()
    assert hub.sent == []


@pytest.mark.parametrize("options", UPLOADS)
def test_nothing_private_goes_to_a_repository_that_may_be_public(make_sft, hub, options):
    hub.repo_info.side_effect = OSError("503")
    with pytest.raises(onefit.OnefitError, match=r"Cannot check that .* is private.*503"):
        make_sft(ROWS, hub_private_repo=True, **options).train()
    assert hub.sent == []


def test_a_private_space_need_not_exist_yet(make_sft, hub):
    hub.repo_exists.return_value, hub.repo_info.side_effect = False, OSError("404")
    make_sft(ROWS, hub_private_repo=True, **UPLOADS[1])
    hub.repo_exists.assert_called_once_with("me/runs", repo_type="space")


def test_a_refusal_comes_before_training_and_a_failed_upload_ends_no_run(make_sft, hub, caplog):
    hub.create_repo.side_effect = OSError("401")
    trainer = make_sft(ROWS, push_to_hub=True)
    with pytest.raises(onefit.OnefitError, match=r"Cannot create out on the hub.*401"):
        trainer.train()
    hub.create_repo.side_effect, hub.upload_folder.side_effect = None, OSError("no route")
    assert trainer.train().global_step == 2
    assert "to someone/tuned: no route" in caplog.text


def test_the_bases_tokenizer_does_not_replace_one_that_is_in_the_repository(make_sft, hub, tiny_model):
    hub.file_exists.side_effect = lambda _, name, **__: name == "tokenizer.json"
    hub.hf_hub_download.return_value = tiny_model() / "tokenizer.json"
    onefit.AutoModelForCausalLM.from_pretrained(tiny_model()).push_to_hub("tuned")
    make_sft(ROWS).model.push_to_hub("tuned")
    assert hub.sent[0] == {"config.json", "generation_config.json", "model.safetensors"}
    assert "tokenizer.json" in hub.sent[1]


def test_another_models_tokenizer_in_the_repository_is_replaced(hub, tiny_model, tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).save(str(other := tmp_path / "tokenizer.json"))
    hub.file_exists.side_effect = lambda _, name, **__: name == "tokenizer.json"
    hub.hf_hub_download.return_value = other
    onefit.AutoModelForCausalLM.from_pretrained(tiny_model()).push_to_hub("tuned")
    assert "tokenizer.json" in hub.sent[0]


def test_a_checkpoints_rollouts_and_reference_stay_here(hub, tiny_model, device, tmp_path):
    options = {"push_to_hub": True, "hub_model_id": "tuned", "save_strategy": "steps", "save_steps": 1, "max_steps": 3}
    options |= {"max_staleness": 2, "beta": 0.1, "sync_ref_model": True}
    prompts = oracle.random_ids([5] * 8)
    with oracle.grpo_trainer(tiny_model(), oracle.id_sum, prompts, tmp_path, device, **options) as trainer:
        trainer.train()
    assert {"pending_rollouts.json", "reference.safetensors"} <= {path.name for path in tmp_path.glob("checkpoint-1/*")}
    model = {"config.json", "generation_config.json", "model.safetensors"}
    assert hub.sent == [model | {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}] * 3
