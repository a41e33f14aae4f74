"""Fine-tune and generate from one copy of the weights, with the names of TRL, PEFT and vLLM."""

from onefit.callbacks import TrainerCallback, TrainerControl, TrainerState
from onefit.dpo import DPOConfig, DPOTrainer
from onefit.errors import DoesNotFit, OnefitError
from onefit.grpo import GRPOConfig, GRPOTrainer
from onefit.judges import BasePairwiseJudge, OpenAIPairwiseJudge, PairRMJudge
from onefit.llm import LLM, LoRARequest
from onefit.lora import LoraConfig, TaskType
from onefit.model import AutoModelForCausalLM, PeftModel, get_peft_model, prepare_model_for_kbit_training
from onefit.online_dpo import OnlineDPOConfig, OnlineDPOTrainer
from onefit.outputs import CompletionOutput, Logprob, RequestOutput
from onefit.plan import Plan
from onefit.quantization import BitsAndBytesConfig
from onefit.reward_model import AutoModelForSequenceClassification
from onefit.sampling import SamplingParams
from onefit.sft import SFTConfig, SFTTrainer
from onefit.structured import StructuredOutputsParams
from onefit.tokenizer import AutoTokenizer

__all__ = [
    "LLM",
    "AutoModelForCausalLM",
    "AutoModelForSequenceClassification",
    "AutoTokenizer",
    "BasePairwiseJudge",
    "BitsAndBytesConfig",
    "CompletionOutput",
    "DPOConfig",
    "DPOTrainer",
    "DoesNotFit",
    "GRPOConfig",
    "GRPOTrainer",
    "LoRARequest",
    "Logprob",
    "LoraConfig",
    "OnefitError",
    "OnlineDPOConfig",
    "OnlineDPOTrainer",
    "OpenAIPairwiseJudge",
    "PairRMJudge",
    "PeftModel",
    "Plan",
    "RequestOutput",
    "SFTConfig",
    "SFTTrainer",
    "SamplingParams",
    "StructuredOutputsParams",
    "TaskType",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "get_peft_model",
    "prepare_model_for_kbit_training",
]
