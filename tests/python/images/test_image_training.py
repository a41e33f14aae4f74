"""Training on images, against transformers and PEFT."""

import json
import re
import shutil
import weakref

import datasets
import oracle
import pytest
import torch
import transformers
import vision
from oracle import assert_close, assert_same_gradients, our_gradients, saved_weights
from paths import MODELS
from sweep import NF4
from vision import PROJECTOR, TOWER, Reference, answer, draw, question

import onefit

ROWS = [
    {"prompt": question("What is it?"), "completion": answer("A tall one."), "images": [draw(20, 50)]},
    {"prompt": question("No picture?", 0), "completion": answer("None."), "images": []},
    {
        "prompt": question("Both?", 2),
        "completion": answer("They differ."),
        "images": [draw(64, 30, 1), draw(17, 17, 2)],
    },
]
ONE_STEP = oracle.KEEP_GRADIENT | {"learning_rate": 0.0, "per_device_train_batch_size": len(ROWS)}
ALL_LINEAR = onefit.LoraConfig(target_modules="all-linear")


def loss_of(reference, rows=ROWS):
    return -torch.cat(
        [reference.completion_logprobs(row["prompt"], row["completion"], row["images"]) for row in rows]
    ).mean()


def check_step(trainer, reference, loss, keep=lambda name: True):
    trainer.train()
    assert oracle.logged(trainer, "loss")[0] == pytest.approx(loss.item(), abs=1e-4)
    theirs = {name: each for name, each in reference.gradients(loss).items() if keep(name)}
    assert_same_gradients(our_gradients(trainer.args.output_dir), theirs)
    # The text model's gradients are larger, and would hide an error in the tower's. A value on the very bound of a
    # clipped module may fall on either side.
    for part in (TOWER, PROJECTOR):
        if own := {name: each for name, each in theirs.items() if part.search(name)}:
            ours = our_gradients(trainer.args.output_dir)
            assert_close({name: ours[name] for name in own}, own, 5e-4 * float(oracle.flat(own).abs().max()))


@pytest.mark.parametrize("family", [*vision.FAMILIES, "qwen3_5_moe"])
def test_full_training_has_the_gradients_of_transformers(family, tiny_vlm, make_sft, tmp_path):
    reference = Reference(folder := tiny_vlm(family))
    trainer = make_sft(ROWS, folder, **ONE_STEP)
    check_step(trainer, reference, loss_of(reference))
    oracle.assert_exact(trainer)
    trainer.save_model(tmp_path / "saved")
    assert_close(Reference(tmp_path / "saved").model.state_dict(), reference.model.state_dict(), 0)
    assert family == "qwen3_5_moe" or saved_weights(tmp_path / "saved").keys() == saved_weights(folder).keys()


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_lora_has_the_gradients_of_peft_with_the_least_memory(family, tiny_vlm, make_sft, tmp_path):
    reference = Reference(folder := tiny_vlm(family), Reference(folder).make_adapter(tmp_path / "adapter"))
    model = oracle.our_model(folder, reference.adapter)
    least = oracle.planned(make_sft(ROWS, model, **ONE_STEP)).minimum
    trainer = make_sft(ROWS, model, memory_budget=least, **ONE_STEP)
    assert trainer.plan.settings["recomputed_layers"] > 0
    check_step(trainer, reference, loss := loss_of(reference))

    trainer.save_model(tmp_path / "saved")
    assert_close(loss_of(Reference(folder, tmp_path / "saved")), loss)
    onefit.PeftModel.from_pretrained(folder, tmp_path / "saved").merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(loss_of(Reference(tmp_path / "merged")), loss)


@pytest.mark.parametrize(
    ("options", "frozen"),
    [
        ({"freeze_vision_tower": True}, [TOWER]),
        ({"freeze_multi_modal_projector": True}, [PROJECTOR]),
        ({"freeze_vision_tower": True, "freeze_multi_modal_projector": True}, [TOWER, PROJECTOR]),
    ],
)
def test_the_tower_and_the_projector_can_be_frozen(options, frozen, tiny_vlm, make_sft, tmp_path):
    def is_trained(name):
        return not any(part.search(name) for part in frozen)

    reference = Reference(tiny_vlm())
    check_step(make_sft(ROWS, tiny_vlm(), **ONE_STEP, **options), reference, loss_of(reference), is_trained)
    make_sft(ROWS, tiny_vlm(), peft_config=ALL_LINEAR, **options).save_model(tmp_path / "adapter")
    names = saved_weights(tmp_path / "adapter")
    assert all(map(is_trained, names))
    assert any("visual" in name for name in names) == (len(frozen) == 1)


@pytest.mark.parametrize(
    "family", [vision.FAMILIES[0], *(pytest.param(each, marks=pytest.mark.long) for each in vision.FAMILIES[1:])]
)
def test_all_biases_include_the_towers(family, tiny_vlm, make_sft, tmp_path):
    adapter = Reference(folder := tiny_vlm(family)).make_adapter(
        tmp_path / "adapter", r".*language.*q_proj|.*text.*q_proj", bias="all"
    )
    reference = Reference(folder, adapter)
    check_step(make_sft(ROWS, oracle.our_model(folder, adapter), **ONE_STEP), reference, loss_of(reference))


def test_an_adapter_without_a_frozen_towers_biases_opens_again(tiny_vlm, make_sft, tmp_path):
    first = make_sft(
        ROWS,
        tiny_vlm(),
        peft_config=onefit.LoraConfig(target_modules="all-linear", bias="all"),
        freeze_vision_tower=True,
    )
    first.train()
    first.save_model(tmp_path / "adapter")
    assert not any(map(TOWER.search, saved_weights(tmp_path / "adapter")))
    again = make_sft(ROWS, oracle.our_model(tiny_vlm(), tmp_path / "adapter"), **ONE_STEP)
    again.train()
    assert oracle.logged(again, "loss")[0] == pytest.approx(
        loss_of(Reference(tiny_vlm(), tmp_path / "adapter")).item(), abs=1e-4
    )


def test_an_adapter_on_the_tower_alone_gets_its_gradient_through_the_text_model(tiny_vlm, make_sft, tmp_path):
    adapter = Reference(tiny_vlm()).make_adapter(tmp_path / "adapter", r".*(blocks\.1\.attn\.qkv|list\.0\.linear_fc2)")
    reference = Reference(tiny_vlm(), adapter)
    check_step(make_sft(ROWS, oracle.our_model(tiny_vlm(), adapter), **ONE_STEP), reference, loss_of(reference))


def test_qlora_of_an_8b_on_large_images_is_planned_within_16_gib(make_sft):
    row = {"input_ids": [151655] * 1024 + [1] * 1024, "image": draw(1024, 1024)}
    options = {"peft_config": ALL_LINEAR, "quantization_config": NF4, "per_device_train_batch_size": 8}
    options |= {"target": "h100", "device": None, "dtype": "bfloat16", "memory_budget": "16GiB"}
    plan = make_sft([row] * 8, MODELS / "qwen3-vl-8b", **options).plan
    assert plan.fits
    assert plan.settings["micro_batch_image_tokens"] >= 1024
    assert "parked_layer_inputs" not in plan.settings


def test_text_alone_loads_no_tower(tiny_vlm, make_sft, tmp_path):
    with_images, without = (make_sft(rows, tiny_vlm(), peft_config=ALL_LINEAR) for rows in (ROWS, ROWS[1:2]))
    assert oracle.planned(without).parts["weights"] < oracle.planned(with_images).parts["weights"]
    without.save_model(tmp_path / "adapter")
    assert all("language_model" in name for name in saved_weights(tmp_path / "adapter"))


def test_a_step_with_no_image_leaves_the_tower_no_gradient(tiny_vlm, make_sft):
    options = {"per_device_train_batch_size": 1, "max_steps": 2, "train_sampling_strategy": "sequential"}
    trainer = make_sft(ROWS[:2], tiny_vlm(), **ONE_STEP | options)
    trainer.train()
    reference = Reference(tiny_vlm())
    norm = oracle.flat(reference.gradients(loss_of(reference, ROWS[1:2]))).norm()
    assert oracle.logged(trainer, "grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("method", ["sft", "kto"])
def test_an_adapter_keeps_its_tower_through_training_on_text(method, tiny_vlm, training_options, closing, tmp_path):
    adapter = Reference(tiny_vlm()).make_adapter(tmp_path / "adapter")
    make = onefit.SFTTrainer if method == "sft" else onefit.KTOTrainer
    rows = [ROWS[1] | {"label": True}, ROWS[1] | {"label": True, "completion": answer("Not one.")}]
    options = training_options | {"max_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    trainer = closing(make(oracle.our_model(tiny_vlm(), adapter), train_dataset=rows, **options))
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    before, after = saved_weights(adapter), saved_weights(tmp_path / "saved")
    assert after.keys() == before.keys()
    assert all("visual" not in name for name in before if not after[name].equal(before[name]))
    trainer.save_merged(tmp_path / "merged")
    assert_close(loss_of(Reference(tmp_path / "merged")), loss_of(Reference(tiny_vlm(), tmp_path / "saved")))


@pytest.mark.parametrize("method", ["distillation", "online_dpo"])
def test_a_trainer_of_text_takes_the_tower_over(method, tiny_vlm, make_sft, training_options, closing, tmp_path):
    first = make_sft(ROWS, tiny_vlm(), peft_config=ALL_LINEAR, max_steps=1, learning_rate=1e-2)
    first.train()
    first.save_model(tmp_path / "first")
    options = training_options | {"train_dataset": [{"prompt": question("Well?", 0)}], "max_steps": 1}
    options |= {"output_dir": tmp_path / "second", "per_device_train_batch_size": 1}
    second = closing(
        onefit.DistillationTrainer(first.model, teacher_model=tiny_vlm(), max_completion_length=4, **options)
        if method == "distillation"
        else onefit.OnlineDPOTrainer(first.model, reward_funcs=oracle.id_sum, max_new_tokens=4, **options)
    )
    second.train()
    second.save_model()
    before, after = saved_weights(tmp_path / "first"), saved_weights(tmp_path / "second")
    assert all(after[name].equal(each) for name, each in before.items() if "visual" in name)


def test_a_merged_model_has_the_template_that_it_was_trained_with(tiny_vlm, make_sft, tmp_path):
    folder = shutil.copytree(tiny_vlm("smolvlm"), tmp_path / "base")
    own = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    (path := tmp_path / "new.jinja").write_text(new := own.replace("message.role", "message.role + ':'"))
    for options, template in (({}, own), ({"chat_template_path": str(path)}, new)):
        make_sft(ROWS, folder, **options).save_model(tmp_path / "saved")
        loaded, _ = transformers.Idefics3Processor.get_processor_dict(tmp_path / "saved")
        assert loaded["chat_template"] == template


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_predictions_see_the_images(family, tiny_vlm, make_sft):
    reference = Reference(tiny_vlm(family))
    rows = [{"messages": row["prompt"] + row["completion"], "images": row["images"]} for row in ROWS]
    predictions, labels, _ = make_sft(rows, reference.folder).predict(rows)
    for row, predicted, labelled in zip(rows, predictions.tolist(), labels.tolist(), strict=True):
        ids = reference.ids(*row.values())
        logits = reference.model(**reference.inputs(ids, row["images"])).logits[0, :-1]
        assert predicted[: len(ids) - 1] == logits.argmax(-1).tolist()
        assert labelled[: len(ids)] == ids


class Stream:
    """It makes its images anew, as one that decodes them does."""

    def __init__(self, rows):
        self.rows, self.images = rows, []

    def __iter__(self):
        for row in self.rows:
            images = [image.copy() for image in row["images"]]
            self.images += map(weakref.ref, images)
            yield row | {"images": images}


def test_streams_have_images_that_are_not_kept_in_memory(tiny_vlm, make_sft):
    reference, stream = Reference(tiny_vlm()), Stream(ROWS)
    trainer = make_sft(stream, tiny_vlm(), **ONE_STEP | {"max_steps": 1})
    assert stream.images
    assert not any(image() for image in stream.images)
    check_step(trainer, reference, loss := loss_of(reference))
    for rows in (ROWS, ROWS[1:2]):
        metrics = make_sft(rows, tiny_vlm(), eval_dataset=Stream(ROWS)).evaluate()
        assert metrics["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_a_stream_whose_images_come_late_needs_the_option(tiny_vlm, make_sft):
    stream, options = Stream([ROWS[1]] * 256 + ROWS), {"max_steps": 100, "per_device_train_batch_size": 3}
    with pytest.raises(onefit.OnefitError, match=r"row 256: .*a stream loads the vision tower only .*limit_mm"):
        make_sft(stream, tiny_vlm(), **options)
    trainer = make_sft(stream, tiny_vlm(), limit_mm_per_prompt={"image": 2}, **options)
    assert trainer.plan.settings["micro_batch_image_tokens"] > 0


def test_rewards_get_the_images_of_a_stream_as_datasets_gives_them(tiny_vlm, training_options):
    def reward(image, **_):
        got.extend(image)
        return [0.0, 1.0]

    got, rows = [], [{"prompt": question("What?"), "image": {"bytes": vision.turned("JPEG"), "path": None}}]
    options = training_options | {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 2}
    for feature in (datasets.Image(), datasets.Image(mode="L")):
        data = datasets.Dataset.from_list(rows).cast_column("image", feature).to_iterable_dataset()
        with onefit.GRPOTrainer(tiny_vlm(), reward, train_dataset=data, **options | {"max_steps": 1}) as trainer:
            trainer.train()
            assert trainer.preview().images[0][:2] == (20, 48)
        theirs = next(iter(data))["image"]
        assert (got[-1].size, got[-1].tobytes()) == (theirs.size, theirs.tobytes())


def test_an_image_in_the_messages_and_in_a_column_is_refused(tiny_vlm, make_sft):
    image = draw(40, 24)
    inline = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Well?"}]}]
    with pytest.raises(onefit.OnefitError, match="hold their own images"):
        make_sft([{"messages": inline + answer("Yes."), "image": image}], tiny_vlm())


def test_every_form_of_a_row_gives_the_same_loss(tiny_vlm, make_sft, tmp_path):
    image, reference = draw(40, 24), Reference(tiny_vlm("gemma3"))
    (path := tmp_path / "image.png").write_bytes(vision.file_of(image))
    messages = question("Well?") + answer("Yes.")
    plain = [{"role": "user", "content": "Well?"}, *answer("Yes.")]
    inline = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Well?"}]}]
    ids = reference.ids(messages, [image])
    arrow = datasets.Dataset.from_list([{"messages": plain, "images": [image]}])
    arrow = arrow.cast_column("images", datasets.List(datasets.Image()))
    arrow.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "image": str(path)}))
    forms = [
        *([{"messages": each, "image": image}] for each in (messages, plain)),
        [{"messages": inline + answer("Yes.")}],
        [{"input_ids": ids, "images": [image]}],
        *(arrow, tmp_path / "rows.parquet", tmp_path / "rows.jsonl"),
    ]
    trainer = make_sft(forms[0], reference.folder)
    expected = -reference.logprobs(ids, [image]).mean().item()
    assert [trainer.evaluate(form)["eval_loss"] for form in forms] == pytest.approx([expected] * len(forms), abs=1e-4)
    assert arrow[0]["images"][0].size == image.size
    with pytest.raises(onefit.OnefitError, match="more images, or a larger one"):
        trainer.evaluate([{"messages": plain, "images": [image] * 2}])


def test_assistant_only_loss_labels_the_replies_around_images(tiny_vlm, make_sft):
    messages = question("One?") + answer("First.") + question("Two?") + answer("Second.")
    rows = [{"messages": messages, "images": [draw(48, 20), draw(10, 10)]}]
    trainer = make_sft(rows, tiny_vlm("smolvlm"), assistant_only_loss=True, max_steps=1)
    preview = trainer.preview()
    assert [text.removesuffix("\n") for text, labelled in preview.first[0] if labelled] == [
        "First.<|im_end|>",
        "Second.<|im_end|>",
    ]
    assert [image[:3] for image in preview.images] == [(48, 20, 12), (10, 10, 20)]
    trainer.train()
    assert (trainer.log_folder / "report.html").read_text().count('<img src="data:image/jpeg') == 2


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("share_prompts", [True, False])
def test_dpo(family, share_prompts, tiny_vlm, training_options, closing):
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": answer("No idea"), "images": row["images"]}
        for row in ROWS
    ]
    pairs[0] = {side: pairs[0]["prompt"] + pairs[0][side] for side in ("chosen", "rejected")} | {
        "image": ROWS[0]["images"][0]
    }
    options = training_options | ONE_STEP | {"share_prompts": share_prompts}
    trainer = closing(onefit.DPOTrainer(tiny_vlm(family), train_dataset=pairs, **options))
    reference = Reference(tiny_vlm(family))
    margins = torch.stack(
        [
            reference.completion_logprobs(row["prompt"], row["completion"], row["images"]).sum()
            - reference.completion_logprobs(row["prompt"], answer("No idea"), row["images"]).sum()
            for row in ROWS
        ]
    )
    check_step(trainer, reference, -torch.nn.functional.logsigmoid(0.1 * (margins - margins.detach())).mean())


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_grpo_encodes_the_images_of_a_group_once(family, tiny_vlm, training_options, closing, monkeypatch):
    sampled, reads = [], []

    def place_in_group(prompts, completion_ids, images, **_):
        sampled[:] = zip(prompts, completion_ids, images, strict=True)
        return [float(index % 4) for index in range(len(prompts))]

    def counted(height, width, tokens, digest, pixels, prefetch, make=onefit._core.Image):
        return make(height, width, tokens, digest, lambda: reads.append(digest) or pixels(), prefetch)

    monkeypatch.setattr(onefit._core, "Image", counted)
    rows = [{"prompt": row["prompt"], "images": row["images"]} for row in ROWS]
    options = training_options | ONE_STEP | {"per_device_train_batch_size": 12, "num_generations": 4}
    options |= {"max_completion_length": 6, "generation_kwargs": {"logit_bias": {vision.IMAGE_ID: -100}}}
    trainer = closing(
        onefit.GRPOTrainer(tiny_vlm(family), place_in_group, train_dataset=rows, log_completions=True, **options)
    )
    trainer.train()
    assert len(reads) == 2 * len(set(reads)) == 6  # For the rollouts, and for the gradient.
    assert oracle.logged(trainer, "sampling/sampling_logp_difference/max")[0] < 1e-3

    reference, rewards = Reference(tiny_vlm(family)), torch.arange(4.0)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    total = 0
    for index, (prompt, completion, images) in enumerate(sampled):
        ids = reference.prompt_ids(prompt, images)
        logits = reference.model(**reference.inputs(ids + completion, images)).logits[0, len(ids) - 1 : -1]
        logprobs = logits[:, : len(reference.tokenizer)].log_softmax(-1)[range(len(completion)), completion]
        total -= advantages[index % 4] * logprobs.sum()
    theirs = reference.gradients(total / sum(len(completion) for _, completion, _ in sampled))
    assert_same_gradients(our_gradients(trainer.args.output_dir), theirs)


def test_stale_and_drafted_rollouts_see_their_images(tiny_vlm, training_options):
    def rollouts(**options):
        def reward(completion_ids, **_):
            sampled.extend(completion_ids)
            return oracle.id_sum(completion_ids)

        sampled, rows = [], [{"prompt": row["prompt"], "images": row["images"]} for row in ROWS]
        options |= {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 3, "learning_rate": 0.0}
        options |= {"max_completion_length": 12, "generation_kwargs": {"logit_bias": {vision.IMAGE_ID: -100}}}
        with onefit.GRPOTrainer(folder, reward, train_dataset=rows, **training_options | options) as trainer:
            trainer.train()
        return sampled

    folder = tiny_vlm("qwen3_5")
    assert rollouts(max_staleness=2, speculative_config={"model": folder, "adaptive": False}) == rollouts()


def test_qlora_with_dropout_resumes_exactly(tiny_vlm, make_sft, tmp_path, device):
    lora = onefit.LoraConfig(target_modules="all-linear", lora_dropout=0.2)
    options = {"peft_config": lora, "quantization_config": NF4, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
    options |= {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    whole = make_sft(ROWS, tiny_vlm(), **options)
    whole.train()
    resumed = make_sft(ROWS, tiny_vlm(), output_dir=tmp_path / "resumed", **options)
    resumed.train(whole.args.output_folder / "checkpoint-2")
    ours, theirs = (saved_weights(each.args.output_folder / "checkpoint-4") for each in (resumed, whole))
    assert all(each.any() for name, each in ours.items() if "list.1" not in name)  # That comes after the last layer.
    assert_close(ours, theirs, 0 if device == "cpu" else 1e-2)


@pytest.mark.parametrize("shards", [1, 2])
def test_two_devices_have_the_same_gradients(shards, tiny_vlm, make_sft, devices):
    reference = Reference(tiny_vlm())
    trainer = make_sft(ROWS, tiny_vlm(), **ONE_STEP, device=devices(2), tensor_parallel_size=shards)
    check_step(trainer, reference, loss_of(reference))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"images": [b"no picture"]}, {}, "row 1: image 0: it is damaged"),
        ({"images": [vision.file_of(draw(90, 90))[:-999]]}, {}, "row 1: image 0: it is damaged"),
        ({"images": ["/no/such/file.png"]}, {}, "row 1: image 0: .*No such file"),
        ({"images": ["https://example.invalid/a.png"]}, {}, "row 1: image 0: training fetches no address"),
        ({"images": [draw(900, 4)]}, {}, "row 1: image 0: absolute aspect ratio"),
        ({"images": []}, {}, "row 1: prompt: the messages have 1 places for an image, and 0"),
        ({"prompt": "Text with no marker", "completion": "."}, {}, "row 1: the text has <image> 0 times"),
        ({"video": "a.mp4"}, {}, "row 1: .*would never see the video"),
        ({"completion": [{"role": "assistant", "content": [{"type": "image"}]}]}, {}, "row 1: completion"),
        (ROWS[2], {"limit_mm_per_prompt": {"image": 1}}, "row 1: it has 2 images, and limit_mm_per_prompt allows 1"),
        ({}, {"max_length": 12}, "row 1: cutting it to 12 tokens would cut its images"),
        ({}, {"max_length": 45, "truncation_mode": "keep_end"}, "row 1: cutting it to 45 tokens"),
        ({"input_ids": [5, vision.IMAGE_ID]}, {}, "row 1: it ends with an image"),
        ({}, {"packing": True, "packing_strategy": "wrapped"}, "would cut through images"),
        ({}, {"mm_processor_kwargs": {"fps": 2}}, "may set max_pixels, min_pixels, size, but not fps"),
    ],
)
def test_bad_rows_are_refused_by_name(change, options, message, tiny_vlm, make_sft):
    with pytest.raises(onefit.OnefitError, match=message):
        make_sft([ROWS[1], ROWS[0] | change], tiny_vlm(), **options)


def test_trainers_and_models_that_take_no_images_refuse_them(tiny_vlm, make_sft, training_options):
    refusal = re.escape("would never see the images")
    with pytest.raises(onefit.OnefitError, match=refusal):
        onefit.KTOTrainer(tiny_vlm(), train_dataset=[ROWS[0] | {"label": True}], **training_options)
    with pytest.raises(onefit.OnefitError, match=refusal):
        make_sft(ROWS)
    earlier = make_sft(ROWS[1:2], tiny_vlm())
    earlier.train()
    with pytest.raises(onefit.OnefitError, match="its data can have no images"):
        make_sft(ROWS, earlier.model)
