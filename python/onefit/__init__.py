"""Fine-tune and generate from one copy of the weights, with the names of TRL, PEFT and vLLM."""

from onefit.callbacks import TrainerCallback, TrainerControl, TrainerState
from onefit.errors import DoesNotFit, OnefitError
from onefit.grpo import GRPOConfig, GRPOTrainer
from onefit.llm import LLM
from onefit.lora import LoraConfig
from onefit.model import AutoModelForCausalLM, BitsAndBytesConfig, PeftModel, get_peft_model
from onefit.outputs import CompletionOutput, Logprob, RequestOutput
from onefit.plan import Plan
from onefit.sampling import SamplingParams
from onefit.sft import SFTConfig, SFTTrainer
from onefit.tokenizer import AutoTokenizer

__all__ = [
    "LLM",
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "BitsAndBytesConfig",
    "CompletionOutput",
    "DoesNotFit",
    "GRPOConfig",
    "GRPOTrainer",
    "Logprob",
    "LoraConfig",
    "OnefitError",
    "PeftModel",
    "Plan",
    "RequestOutput",
    "SFTConfig",
    "SFTTrainer",
    "SamplingParams",
    "TrainerCallback",
    "TrainerControl",
    "TrainerState",
    "get_peft_model",
]
