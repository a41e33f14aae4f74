# What the GRPO and the Online DPO run of docs/learning.md share.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: out/last_word/train.jsonl
eval_dataset_name: out/last_word/test.jsonl
reward_funcs: [examples.last_word.correct]
use_peft: true
lora_dropout: 0
learning_rate: 5e-4
temperature: 1
max_completion_length: 1
max_steps: 30
logging_steps: 2
eval_strategy: steps
eval_steps: 10
eval_on_start: true
