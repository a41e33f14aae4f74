"""Errors with advice, for the names and attributes that scripts know from TRL, PEFT, transformers and Unsloth."""

from collections.abc import Mapping

from onefit.errors import OnefitError


class MissingAttribute(OnefitError, AttributeError):
    """An AttributeError, so that `hasattr` and `getattr` with a default still work."""


class MissingName(OnefitError, ImportError):
    """An ImportError, since `from onefit import name` would replace the text of an AttributeError."""


def by_name(advice: Mapping[str, str]) -> dict[str, str]:
    """Spreads each piece of advice over the names, separated by spaces, that it is given for."""
    return {name: text for names, text in advice.items() for name in names.split()}


_TRAINERS = "CPO BCO GKD GOLD PPO PRM NashMD XPO"
_NAMES = by_name(
    {
        " ".join(f"{method}Trainer {method}Config" for method in _TRAINERS.split()): (
            "Its trainers are SFTTrainer, DPOTrainer, KTOTrainer, ORPOTrainer, GRPOTrainer, RLOOTrainer, "
            "OnlineDPOTrainer, RewardTrainer and DistillationTrainer. "
            "For this method use TRL, which loads what onefit saves."
        ),
        "Trainer TrainingArguments": "Use SFTTrainer and SFTConfig, which also take rows of input_ids and labels.",
        "apply_chat_template extract_prompt is_conversational is_conversational_from_value maybe_apply_chat_template "
        "maybe_convert_to_chatml maybe_extract_prompt": (
            "The trainers apply the chat template and find the prompt themselves. Or import it from trl."
        ),
        "add_response_schema get_training_chat_template supports_tool_calling maybe_unpair_preference_dataset "
        "unpair_preference_dataset init_zero_verbose": "It needs no model, so import it from trl.",
        "GenerationConfig TextIteratorStreamer TextStreamer set_seed": "That of transformers works here.",
        "pack_dataset": "Set packing=True in SFTConfig.",
        "prepare_multimodal_messages AutoProcessor": (
            "The trainers and LLM prepare images themselves. Give the processor's settings as mm_processor_kwargs."
        ),
        "setup_chat_format get_chat_template": (
            "Set chat_template_path in SFTConfig, or use clone_chat_template, or set tokenizer.chat_template."
        ),
        "create_reference_model SyncRefModelCallback": (
            "The reference is the model before its first step. To move it, set sync_ref_model=True in the config."
        ),
        "get_kbit_device_map": "Leave device_map out, and name the device in the trainer's config.",
        "DataCollatorForCompletionOnlyLM DataCollatorForLanguageModeling train_on_responses_only": (
            "Choose the labels with completion_only_loss or assistant_only_loss in SFTConfig."
        ),
        "LogCompletionsCallback WeaveCallback": (
            "Set log_completions=True in GRPOConfig, or call model.generate in a callback of your own."
        ),
        "RichProgressCallback": "Leave it out: a terminal gets a progress bar anyway.",
        "BEMACallback": "A callback cannot read the weights. Average those of the checkpoints afterwards.",
        "FastLanguageModel FastModel FastVisionModel": (
            "Use AutoModelForCausalLM, AutoTokenizer and get_peft_model. The manual's moving.md has a table."
        ),
    }
)


def missing_name(name: str) -> Exception:
    if name in _NAMES:
        return MissingName(f"onefit has no {name}. {_NAMES[name]}")
    return AttributeError(f"module 'onefit' has no attribute {name!r}")


def missing_attribute(owner: object, name: str, advice: Mapping[str, str], otherwise: str) -> AttributeError:
    text = f"{type(owner).__name__} has no attribute {name}."
    if name.startswith("_"):
        return AttributeError(text)
    return MissingAttribute(f"{text} {advice.get(name, otherwise)}")
