"""TRL's Online DPO script with its imports changed. It trains every weight, on one device however many are visible.

PairRMJudge needs `pip install 'onefit[pairrm]'`. It runs in a child process, whose memory is in the plan.
"""

import argparse

from datasets import load_dataset

from onefit import AutoModelForCausalLM, AutoTokenizer, OnlineDPOConfig, OnlineDPOTrainer, PairRMJudge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen2-0.5B-Instruct")
    parser.add_argument("--data", default="trl-lib/ultrafeedback-prompt")
    parser.add_argument("--ranker", default="llm-blender/PairRM-hf")
    parser.add_argument("--output-dir", default="out/judge")
    flags = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(flags.model)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    judge = PairRMJudge(flags.ranker)
    prompts = load_dataset(flags.data, split="train")

    args = OnlineDPOConfig(output_dir=flags.output_dir, logging_steps=10)
    trainer = OnlineDPOTrainer(model=model, judge=judge, args=args, processing_class=tokenizer, train_dataset=prompts)
    trainer.train()


if __name__ == "__main__":
    main()
