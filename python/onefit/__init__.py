"""Fine-tune and generate from one copy of the weights, with the names of TRL, PEFT and vLLM."""

from typing import TYPE_CHECKING

from onefit.config.distillation import DistillationConfig
from onefit.config.dpo import DPOConfig
from onefit.config.grpo import GRPOConfig
from onefit.config.kto import KTOConfig
from onefit.config.lora import LoraConfig, TaskType
from onefit.config.online_dpo import OnlineDPOConfig
from onefit.config.orpo import ORPOConfig
from onefit.config.quantization import BitsAndBytesConfig
from onefit.config.reward import RewardConfig
from onefit.config.rloo import RLOOConfig
from onefit.config.sampling import SamplingParams
from onefit.config.sft import SFTConfig
from onefit.config.structured import StructuredOutputsParams
from onefit.errors import DoesNotFit, OnefitError
from onefit.inference.inputs import LoRARequest
from onefit.inference.outputs import CompletionOutput, Logprob, RequestOutput
from onefit.judges import BasePairwiseJudge, OpenAIPairwiseJudge, PairRMJudge
from onefit.llm import LLM
from onefit.missing import missing_name
from onefit.models.auto import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoPeftModelForCausalLM,
    get_peft_model,
    prepare_model_for_kbit_training,
)
from onefit.models.chat_template import clone_chat_template
from onefit.models.peft import PeftModel
from onefit.models.tokenizer import AutoTokenizer
from onefit.plan import Plan
from onefit.scripts.arguments import ModelConfig, ScriptArguments, get_peft_config, get_quantization_config
from onefit.scripts.mixture import DatasetConfig, DatasetMixtureConfig, get_dataset
from onefit.trainers.callbacks import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState
from onefit.trainers.distillation import DistillationTrainer
from onefit.trainers.dpo import DPOTrainer
from onefit.trainers.grpo import GRPOTrainer
from onefit.trainers.kto import KTOTrainer
from onefit.trainers.online_dpo import OnlineDPOTrainer
from onefit.trainers.orpo import ORPOTrainer
from onefit.trainers.predictions import EvalPrediction
from onefit.trainers.reward import RewardTrainer
from onefit.trainers.rloo import RLOOTrainer
from onefit.trainers.sft import SFTTrainer

if TYPE_CHECKING:
    from onefit.scripts.parser import HfArgumentParser, TrlParser
else:

    def __getattr__(name: str) -> object:
        if name not in ("HfArgumentParser", "TrlParser"):
            raise missing_name(name)
        from onefit.scripts import parser  # It imports transformers, which takes a while.

        return getattr(parser, name)


__all__ = [
    "LLM",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSequenceClassification",
    "AutoPeftModelForCausalLM",
    "AutoTokenizer",
    "BasePairwiseJudge",
    "BitsAndBytesConfig",
    "CompletionOutput",
    "DPOConfig",
    "DPOTrainer",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "DoesNotFit",
    "EarlyStoppingCallback",
    "EvalPrediction",
    "GRPOConfig",
    "GRPOTrainer",
    "HfArgumentParser",
    "KTOConfig",
    "KTOTrainer",
    "LoRARequest",
    "Logprob",
    "LoraConfig",
    "ModelConfig",
    "ORPOConfig",
    "ORPOTrainer",
    "OnefitError",
    "OnlineDPOConfig",
    "OnlineDPOTrainer",
    "OpenAIPairwiseJudge",
    "PairRMJudge",
    "PeftModel",
    "Plan",
    "RLOOConfig",
    "RLOOTrainer",
    "RequestOutput",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "SamplingParams",
    "ScriptArguments",
    "StructuredOutputsParams",
    "TaskType",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "TrlParser",
    "clone_chat_template",
    "get_dataset",
    "get_peft_config",
    "get_peft_model",
    "get_quantization_config",
    "prepare_model_for_kbit_training",
]
