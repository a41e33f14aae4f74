"""Writes docs/option-table.md, from our classes and the fields of those that they stand in for."""

import dataclasses
from pathlib import Path

import peft
import transformers
import trl
import trl.experimental.online_dpo
import trl.experimental.orpo

import onefit
from onefit.config.llm import LLMConfig

PAGE = Path(__file__).parents[2] / "docs" / "option-table.md"

# vLLM 0.33 is too large to install for this. These are its fields and keywords.
VLLM_SAMPLING = """
    allowed_token_ids bad_words detokenize extra_args flat_logprobs frequency_penalty ignore_eos
    include_stop_str_in_output logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens n output_kind
    output_text_buffer_length presence_penalty prompt_logprob_start prompt_logprob_token_ids prompt_logprobs
    repetition_detection repetition_penalty routed_experts_prompt_start seed skip_clone skip_reading_prefix_cache
    skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream_interval structured_outputs temperature
    thinking_token_budget top_k top_p trace_decode_token_ids watermarking
"""
VLLM_LLM = """
    allowed_local_media_path allowed_media_domains attention_config chat_template compilation_config convert
    cpu_offload_gb disable_custom_all_reduce dtype enable_return_routed_experts enforce_eager gpu_memory_utilization
    hf_overrides hf_token kv_cache_memory_bytes logits_processors mm_processor_kwargs offload_group_size
    offload_num_in_group offload_params offload_prefetch_step pooler_config profiler_config quantization
    quantization_config return_sampling_mask revision runner seed skip_tokenizer_init spec_method spec_model spec_tokens
    structured_outputs_config tensor_parallel_size tokenizer tokenizer_mode tokenizer_revision trust_remote_code
"""
VLLM_ENGINE = """
    async_scheduling attention_backend block_size cudagraph_capture_sizes data_parallel_size disable_log_stats
    distributed_executor_backend download_dir enable_chunked_prefill enable_lora enable_prefix_caching enable_sleep_mode
    fully_sharded_loras generation_config kv_cache_dtype load_format logprobs_mode lora_dtype max_cpu_loras
    max_cudagraph_capture_size max_logprobs max_lora_rank max_loras max_model_len max_num_batched_tokens max_num_seqs
    model_impl override_generation_config pipeline_parallel_size speculative_config use_tqdm_on_load
"""
TRAINERS = {
    onefit.SFTConfig: trl.SFTConfig,
    onefit.DPOConfig: trl.DPOConfig,
    onefit.KTOConfig: trl.KTOConfig,
    onefit.ORPOConfig: trl.experimental.orpo.ORPOConfig,
    onefit.GRPOConfig: trl.GRPOConfig,
    onefit.RLOOConfig: trl.RLOOConfig,
    onefit.OnlineDPOConfig: trl.experimental.online_dpo.OnlineDPOConfig,
    onefit.RewardConfig: trl.RewardConfig,
    onefit.DistillationConfig: trl.DistillationConfig,
}
HEAD = """# Every option

Each field of TRL 1.16's configs, PEFT 0.22's `LoraConfig` and vLLM 0.33's `SamplingParams` and `LLM`, and
[what happens to it](options.md#no-option-is-silently-ignored). Of the further engine arguments that vLLM's `LLM` passes
on, those that are not listed are refused. `python tests/python/option_table.py` writes this page.
"""


def fields(config):
    return {field.name for field in dataclasses.fields(config) if field.init}


def answer(ours, name):
    name = ours.RENAMED.get(name, name)
    (found,) = [
        kind
        for kind, names in (("honoured", ours.types()), ("not needed", ours.UNNEEDED), ("refused", ours.REFUSED))
        if name in names
    ]
    return found


def section(title, ours, names):
    lines = [f"## {title}\n", "| | options |", "|---|---|"]
    for kind in ("honoured", "not needed", "refused"):
        if listed := sorted(name for name in names if answer(ours, name) == kind):
            lines.append(f"| {kind} | {', '.join(f'`{name}`' for name in listed)} |")
    return "\n".join(lines) + "\n"


def render():
    shared = {
        name for name in fields(transformers.TrainingArguments) if len({answer(ours, name) for ours in TRAINERS}) == 1
    }
    sections = [
        section("All training configs", onefit.SFTConfig, shared),
        *(section(f"`{ours.__name__}`", ours, fields(theirs) - shared) for ours, theirs in TRAINERS.items()),
        section("`LoraConfig`", onefit.LoraConfig, fields(peft.LoraConfig)),
        section("`SamplingParams`", onefit.SamplingParams, VLLM_SAMPLING.split()),
        section("`LLM`", LLMConfig, (VLLM_LLM + VLLM_ENGINE).split()),
    ]
    return "\n".join([HEAD, *sections])


if __name__ == "__main__":
    PAGE.write_text(render())
