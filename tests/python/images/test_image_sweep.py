"""The sweep's random jobs with images: with real towers' widths on a GPU, and a few tiny ones on the CPU.

ONEFIT_SWEEP=FIRST:END chooses the seeds.
"""

import os
import random

import oracle
import pytest
import torch
import vision
from vision import PROJECTOR, TOWER, Reference, answer, draw, question

import onefit

ON_GPU = os.environ.get("ONEFIT_TEST_DEVICE", "cpu").startswith("cuda")
SEEDS = range(*map(int, os.environ.get("ONEFIT_SWEEP", f"0:{2 * len(vision.FAMILIES) if ON_GPU else 3}").split(":")))


def draw_rows(choose, longest):
    def text():
        return "".join(choose.choices("abcdefgh ", k=choose.randint(4, longest // 4)))

    def image():
        return draw(choose.randint(8, longest), choose.randint(8, longest), choose.random())

    each_images = [[image() for _ in range(count)] for count in (1, *choose.choices((0, 1, 2), k=choose.randint(1, 3)))]
    return [{"prompt": question(text(), len(own)), "completion": answer(text()), "images": own} for own in each_images]


def sft(planned, rows, folder):
    options = oracle.QUIET | oracle.KEEP_GRADIENT | {"learning_rate": 0.0, "max_length": None, "output_dir": folder}
    with planned(onefit.SFTTrainer, train_dataset=rows, per_device_train_batch_size=len(rows), **options) as trainer:
        trainer.train()
        oracle.assert_exact(trainer)

    def by_part(gradients):
        def part(name):
            return "tower" if TOWER.search(name) else "projector" if PROJECTOR.search(name) else "text"

        return {
            own: oracle.flat({name: each for name, each in sorted(gradients.items()) if part(name) == own})
            for own in map(part, gradients)
        }

    def gradients(reference):
        terms = torch.cat([reference.completion_logprobs(*row.values()) for row in rows])
        # The sum stands for a loss scale, without which fp16's gradient would underflow.
        return by_part({name: each / len(terms) for name, each in reference.gradients(-terms.sum()).items()})

    return by_part(oracle.our_gradients(folder)), gradients


def generate(planned, rows, folder):
    params = onefit.SamplingParams(
        max_tokens=24, n=2, seed=0, logprobs=0, ignore_eos=True, logit_bias={vision.IMAGE_ID: -100}
    )
    chats = []
    for row in rows:
        images = [{"type": "image_pil", "image_pil": each} for each in row["images"]]
        chats.append([{"role": "user", "content": [*images, row["prompt"][0]["content"][-1]]}])
    limits = {"max_model_len": 2048 if ON_GPU else 512, "max_num_seqs": 8, "limit_mm_per_prompt": {"image": 2}}
    with planned(onefit.LLM, use_tqdm_on_load=False, **limits) as llm:
        outputs = llm.chat(chats, params, use_tqdm=False)
    samples = [
        (output.prompt_token_ids, completion, row["images"])
        for output, row in zip(outputs, rows, strict=True)
        for completion in output.outputs
    ]

    @torch.no_grad()
    def logprobs(reference):
        return {
            "decoded": torch.cat(
                [reference.logprobs(ids + own.token_ids, images, len(ids)) for ids, own, images in samples]
            )
        }

    return {"decoded": torch.cat([oracle.drawn_logprobs(own) for _, own, _ in samples])}, logprobs


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed}-{vision.FAMILIES[seed % len(vision.FAMILIES)]}")
def test_a_random_job_equals_transformers_and_peft(seed, device, has_bf16, tmp_path, record_property):
    choose, (turn, index) = random.Random(seed), divmod(seed, len(vision.FAMILIES))
    method, has_adapter = [(sft, True), (generate, choose.random() < 0.5), (sft, False)][(turn + index) % 3]
    dtype = choose.choice(("bfloat16", "bfloat16", "float16")) if has_bf16 else "float16"
    folder = vision.make_model(tmp_path / "model", vision.FAMILIES[index], ON_GPU, device)
    adapter = (
        Reference(folder, device=device).make_adapter(tmp_path / "adapter", deviation=0.04) if has_adapter else None
    )

    def planned(make, **options):
        options |= {"device": device, "dtype": dtype, "wait_for_memory": 120}
        with make(oracle.our_model(folder, adapter), memory_budget="4GiB", **options) as roomy:
            plan = oracle.planned(roomy)
        budget = plan.minimum + int(choose.choice((0, choose.random(), 1)) * max(0, plan.total - plan.minimum))
        return make(oracle.our_model(folder, adapter), memory_budget=budget, **options)

    ours, compute = method(planned, draw_rows(choose, 900 if ON_GPU else 60), tmp_path / "out")
    exact, theirs = (
        compute(Reference(folder, adapter, each, device)) for each in (torch.float32, getattr(torch, dtype))
    )
    allowed = {name: 2 * (theirs[name] - value).norm() for name, value in exact.items()}
    shares = {name: round(float((ours[name] - value).norm() / allowed[name]), 2) for name, value in exact.items()}
    record_property("shares of the tolerance", shares)
    assert all(allowed[name] < 0.5 * value.norm() for name, value in exact.items()), "Anything would pass."
    assert max(shares.values()) <= 1, (shares, method.__name__, dtype)
