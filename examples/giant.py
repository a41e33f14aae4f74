"""Loads a checkpoint of any size, safetensors or pytorch_model.bin, through a host buffer of a fixed size.

With --tensor-parallel-size each rank reads only its own slice. To plan for a model that is not here:
onefit plan generate --model models/llama-65b --tensor_parallel_size 4 --target a100-40gb
"""

import argparse
import resource

from onefit import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--load-in-4bit", action="store_true")
    flags = parser.parse_args()

    quantization = "bitsandbytes" if flags.load_in_4bit else None
    placement = {"device": flags.device, "tensor_parallel_size": flags.tensor_parallel_size}
    with LLM(flags.model, **placement, quantization=quantization, wait_for_memory=600, find_limits=True) as llm:
        print(llm.plan)
        print(llm.generate("The tallest tree is", SamplingParams(temperature=0))[0].outputs[0].text)
    print(f"The process held at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB of host memory.")


if __name__ == "__main__":
    main()
