"""Images in requests to an `LLM` and its server."""

import base64
import http.server
import io
import itertools
import json
import struct
import threading
import time
import zlib

import oracle
import PIL.Image
import PIL.ImageDraw
import pytest
import torch
import transformers
import vision
from oracle import assert_close, drawn_logprobs, prompt_logprobs
from vision import Reference, draw, file_of

import onefit
from onefit.images.processors import open_processor

SAMPLED = {"max_tokens": 6, "ignore_eos": True, "seed": 0, "logprobs": 0, "logit_bias": {vision.IMAGE_ID: -100}}
LIMIT = {"limit_mm_per_prompt": {"image": 3}}


def conversation(images, text="What do you see here?", kind="image_pil"):
    parts = [{"type": kind, kind: {"url": each} if kind == "image_url" else each} for each in images]
    return [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Look at this: "}, *parts, {"type": "text", "text": text}],
        }
    ]


def chat(llm, each_images, adapters=None, **params):
    sampling = onefit.SamplingParams(**SAMPLED | params)
    return llm.chat([conversation(images) for images in each_images], sampling, use_tqdm=False, lora_request=adapters)


def assert_as_transformers(reference, output, images):
    messages = conversation([None] * len(images), kind="image")
    assert output.prompt_token_ids == reference.prompt_ids(messages, images)
    for completion in output.outputs:
        theirs = reference.logprobs(output.prompt_token_ids + completion.token_ids, images)
        assert_close(drawn_logprobs(completion), theirs[-len(completion.token_ids) :])
        if output.prompt_logprobs:
            assert_close(prompt_logprobs(output), theirs[: -len(completion.token_ids)])


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.parametrize("step_tokens", [512, 7])
def test_prefill_and_decoding_equal_transformers(family, step_tokens, tiny_vlm, make_llm):
    llm = make_llm(tiny_vlm(family), max_num_batched_tokens=step_tokens, max_num_seqs=4, **LIMIT)
    each_images = [[draw(20, 50)], [], [draw(64, 30, 1), draw(17, 17, 2)], [draw(20, 50)] * 2]
    for params in ({"prompt_logprobs": 0}, {"n": 2}):
        for output, images in zip(chat(llm, each_images, **params), each_images, strict=True):
            assert_as_transformers(Reference(tiny_vlm(family)), output, images)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_requests_share_the_cache_only_as_far_as_their_images(family, tiny_vlm, make_llm):
    llm, first, other = make_llm(tiny_vlm(family), **LIMIT), draw(40, 40), draw(40, 40)
    other.putpixel((39, 39), (1, 2, 3))
    outputs = [chat(llm, [[image]])[0] for image in (first, other, first.copy())]
    start = outputs[0].prompt_token_ids.index(vision.IMAGE_ID)
    assert outputs[1].num_cached_tokens <= start
    assert outputs[2].num_cached_tokens >= start + outputs[0].prompt_token_ids.count(vision.IMAGE_ID)
    for output, image in zip(outputs, (first, other, first), strict=True):
        assert_as_transformers(Reference(tiny_vlm(family)), output, [image])


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_large"])
def test_the_least_memory_changes_no_result(family, tiny_vlm, make_llm):
    least = oracle.planned(make_llm(tiny_vlm(family), **LIMIT)).minimum
    llm = make_llm(tiny_vlm(family), memory_budget=int(1.05 * least), **LIMIT)
    each_images = [[draw(30 + 9 * seed, 40, seed), draw(40, 20, seed)] for seed in range(4)]
    for output, images in zip(chat(llm, each_images, n=2), each_images, strict=True):
        assert_as_transformers(Reference(tiny_vlm(family)), output, images)


@pytest.mark.parametrize(("family", "drafts"), [("qwen3_vl", "model"), ("qwen3_5_moe", "ngram"), ("gemma3", "ngram")])
def test_drafts_change_no_result(family, drafts, tiny_vlm, make_llm):
    drafter = {"model": str(tiny_vlm())} if drafts == "model" else {"method": "ngram", "prompt_lookup_min": 1}
    speculation = drafter | {"num_speculative_tokens": 3, "adaptive": False}
    llm, each_images = make_llm(tiny_vlm(family), speculative_config=speculation, **LIMIT), [[draw(20, 50)], []]
    outputs = chat(llm, each_images, max_tokens=12, allowed_token_ids=list(b"eth"), logit_bias=None)
    for output, images in zip(outputs, each_images, strict=True):
        assert_as_transformers(Reference(tiny_vlm(family)), output, images)


def test_each_requests_adapter_reaches_the_tower(tiny_vlm, make_llm, tmp_path):
    adapter = Reference(tiny_vlm()).make_adapter(tmp_path / "adapter")
    llm = make_llm(tiny_vlm(), enable_lora=True, max_lora_rank=8)
    images = [draw(30, 30)]
    outputs = chat(llm, [images] * 2, [onefit.LoRARequest("own", 1, adapter), None])
    for output, own in zip(outputs, (adapter, None), strict=True):
        assert_as_transformers(Reference(tiny_vlm(), own), output, images)


def test_a_tower_that_does_not_fit_leaves_the_model_open_for_text(tiny_vlm, make_llm):
    folder, options = tiny_vlm("qwen3_5"), {"max_model_len": 256}
    llm = make_llm(folder, memory_budget=oracle.planned(make_llm(folder, **options)).minimum, **options)
    before = oracle.greedy(llm, [[5, 6, 7]])
    with pytest.raises(onefit.DoesNotFit):
        chat(llm, [[draw(30, 20)]])
    assert oracle.greedy(llm, [[5, 6, 7]]) == before


def test_a_sampled_image_token_is_text_in_the_next_turn(tiny_vlm, make_llm):
    """As between the tool calls of a rollout, whose requests go straight to the engine."""
    llm, images = make_llm(tiny_vlm(), enable_prefix_caching=False), [draw(20, 50)]
    (whole,) = chat(llm, [images], logit_bias={vision.IMAGE_ID: 100})
    params = llm._inputs.core_params(onefit.SamplingParams(**SAMPLED | {"logit_bias": {vision.IMAGE_ID: 100}}))
    tiles = llm._inputs.open_images(images, prepares_now=True).tiles
    request = onefit._core.Request(whole.prompt_token_ids + [vision.IMAGE_ID] * 2, params, None, tiles)
    (result,) = llm._engine.core.generate([request], None)
    continued = torch.tensor([position[0].logprob for position in result.completions[0].logprobs])
    assert_close(continued[:4], drawn_logprobs(whole.outputs[0])[2:])


@pytest.mark.parametrize("longest_edge", [24, 30, 48, 60])
def test_smolvlm_has_the_tiles_of_transformers_at_any_size(longest_edge, tiny_vlm):
    folder, options = tiny_vlm("smolvlm"), {"size": {"longest_edge": longest_edge}}
    ours = open_processor(folder, json.loads((folder / "config.json").read_text()), None, options)
    theirs = vision.Idefics3ImageProcessorPil.from_pretrained(folder, **options)
    for size in itertools.permutations((1, 17, 40, 40, 49, 70), 2):
        made = theirs([[image := draw(*size)]], return_row_col_info=True)
        tiling = ours.tiling(*size)
        assert (tiling.rows, tiling.cols) == (made["rows"][0][0], made["cols"][0][0])
        assert len(ours.pixels(image, tiling)) == len(made["pixel_values"][0])


def test_a_model_for_text_loads_its_tower_at_the_first_image(tiny_vlm, make_llm):
    llm, image = make_llm(tiny_vlm("qwen3_5")), draw(30, 20)
    assert "max_image_tokens" not in llm.plan.settings
    reference = Reference(tiny_vlm("qwen3_5"))
    text = reference.tokenizer.apply_chat_template(
        conversation([None], kind="image"), tokenize=False, add_generation_prompt=True
    )
    prompts = [{"prompt": text}, {"prompt_token_ids": reference.tokenizer(text)["input_ids"]}]
    prompts = [each | {"multi_modal_data": {"image": image}} for each in prompts]
    for output in oracle.generate(llm, prompts, **SAMPLED):
        assert_as_transformers(reference, output, [image])
    with pytest.raises(onefit.OnefitError, match="Prompt 0: the text has <image> 0 times"):
        oracle.generate(llm, [{"prompt": "Hello", "multi_modal_data": {"image": image}}])
    with pytest.raises(onefit.OnefitError, match="would never see an image"):
        chat(make_llm(tiny_vlm(), limit_mm_per_prompt={"image": 0}), [[image]])


def test_the_largest_image_bounds_the_plan(tiny_vlm, make_llm):
    large, small = (
        make_llm(tiny_vlm(), max_num_batched_tokens=16, mm_processor_kwargs={"max_pixels": most})
        for most in (12800, 640)
    )
    assert oracle.planned(small).arena < oracle.planned(large).arena
    assert chat(small, [[draw(200, 200)]])[0].prompt_token_ids.count(vision.IMAGE_ID) == 9
    for llm in (large, small):
        for size in ((400, 2), (2, 2), (1990, 10), (300, 300)):
            chat(llm, [[draw(*size)]])


def data_url(content):
    return "data:image/png;base64," + base64.b64encode(content).decode()


def turned_after_its_pixels():
    """A PNG file may have its EXIF chunk last."""
    content = vision.turned("PNG")
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4])
    return content[:start] + content[end:-12] + content[start:end] + content[-12:]


def transparent():
    image = draw(30, 30)
    image.putalpha(draw(30, 30, 1).convert("L"))
    return file_of(image)


@pytest.mark.parametrize(
    "content",
    [
        *map(vision.turned, ("JPEG", "TIFF")),
        turned_after_its_pixels(),
        transparent(),
        *(file_of(draw(30, 22).convert(mode), kind) for mode, kind in (("L", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"))),
    ],
    ids=["rotated", "rotated-tiff", "rotated-png", "transparent", "grey", "palette", "cmyk"],
)
def test_files_are_read_as_transformers_reads_them(content, tiny_vlm, make_llm):
    messages = conversation([data_url(content)], kind="image_url")
    (output,) = make_llm(tiny_vlm()).chat(messages, onefit.SamplingParams(**SAMPLED), use_tqdm=False)
    assert_as_transformers(Reference(tiny_vlm()), output, [PIL.Image.open(io.BytesIO(content))])


def ask(client, *urls):
    body = {"model": "base", "messages": conversation(urls, kind="image_url"), "max_tokens": 4, "temperature": 0}
    response = client.post("/v1/chat/completions", **body, logprobs=True, return_token_ids=True)
    return response.status_code, response.json()


def refusal(client, *urls):
    status, body = ask(client, *urls)
    assert (status, body["error"]["param"]) == (400, "messages")
    return body["error"]["message"]


def test_each_api_of_the_server_takes_a_data_url(tiny_vlm, make_llm, serve):
    client, image = serve(make_llm(tiny_vlm("smolvlm"))), draw(50, 20)
    _, body = ask(client, url := data_url(file_of(image)))
    (choice,) = body["choices"]
    theirs = Reference(tiny_vlm("smolvlm")).logprobs(body["prompt_token_ids"] + choice["token_ids"], [image])
    assert_close(torch.tensor([each["logprob"] for each in choice["logprobs"]["content"]]), theirs[-4:])

    def content(kind, part):
        return [
            {
                "role": "user",
                "content": [
                    {"type": kind, "text": "Look at this: "},
                    part,
                    {"type": kind, "text": "What do you see here?"},
                ],
            }
        ]

    messages = content("text", {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}})
    reply = client.post("/v1/messages", model="base", messages=messages, max_tokens=4, temperature=0).json()
    assert reply["content"][0]["text"] == choice["message"]["content"]
    items = content("input_text", {"type": "input_image", "image_url": url})
    reply = client.post("/v1/responses", model="base", input=items, max_output_tokens=4, temperature=0).json()
    assert reply["usage"]["input_tokens"] == len(body["prompt_token_ids"])
    assert reply["output"][0]["content"][0]["text"] == choice["message"]["content"]


def claiming(width, height):
    """A PNG file whose header has that size."""
    content, header = file_of(draw(8, 8)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_the_server_refuses_bad_images_quickly_and_goes_on(tiny_vlm, make_llm, serve):
    client, good = serve(make_llm(tiny_vlm(), max_model_len=64, **LIMIT)), data_url(file_of(draw(20, 20)))
    began = time.process_time()
    assert "image 1: it is damaged" in refusal(client, good, data_url(b"nothing"))
    assert "image 0: it is damaged" in refusal(client, data_url(file_of(draw(90, 90))[:-999]))
    assert "none of the formats" in refusal(client, data_url(file_of(draw(8, 8), "EPS")))
    assert "base64 is damaged" in refusal(client, "data:image/png;base64,?")
    assert "9,000 x 9,000 pixels" in refusal(client, data_url(claiming(9000, 9000)))
    assert "67,108,864 pixels" in refusal(client, data_url(claiming(10**6, 10**6)))
    assert "limit_mm_per_prompt allows 3" in refusal(client, *[good] * 4)
    assert "maximum context length" in refusal(client, *[data_url(claiming(8000, 8000))] * 3)
    assert "not dict" in refusal(client, {"path": "image.png"})
    assert time.process_time() - began < 2
    assert ask(client, good)[0] == 200


@pytest.fixture
def host():
    """Gives the port of a server on 127.0.0.1, and the paths that it has been asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moves = {"/near": "/image", "/loop": "/loop", "/far": f"http://localhost:{self.server.server_port}/image"}
            self.send_response(302 if self.path in moves else 200 if self.path == "/image" else 404)
            self.send_header("Location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(file_of(draw(20, 20)))

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def test_addresses_are_fetched_only_from_the_named_hosts(tiny_vlm, make_llm, serve, host, monkeypatch):
    port, asked = host
    assert "allowed_media_domains" in refusal(serve(make_llm(tiny_vlm())), f"http://127.0.0.1:{port}/image")
    client = serve(make_llm(tiny_vlm(), allowed_media_domains=["127.0.0.1"]))
    for url in (f"http://localhost:{port}/image", f"http://127.0.0.1@localhost:{port}/image"):
        assert "localhost is not among allowed_media_domains" in refusal(client, url)
    assert "must start with" in refusal(client, f"ftp://127.0.0.1:{port}/image")
    assert asked == []
    assert "localhost is not among" in refusal(client, f"http://127.0.0.1:{port}/far")
    assert asked == ["/far"]
    assert "redirected more than" in refusal(client, f"http://127.0.0.1:{port}/loop")
    assert "status 404" in refusal(client, f"http://127.0.0.1:{port}/other")
    sent = ask(client, data_url(file_of(draw(20, 20))))[1]["choices"][0]["token_ids"]
    assert ask(client, f"http://127.0.0.1:{port}/near")[1]["choices"][0]["token_ids"] == sent
    monkeypatch.setattr("onefit.images.fetching.MAX_BYTES", 100)
    assert "its file has more than" in refusal(client, f"http://127.0.0.1:{port}/image")


def test_files_are_read_only_from_the_named_folder(tiny_vlm, make_llm, serve, tmp_path):
    (folder := tmp_path / "media").mkdir()
    for path in (folder / "an image.png", tmp_path / "media-outside.png"):
        path.write_bytes(file_of(draw(20, 20)))
    (folder / "link.png").symlink_to(tmp_path / "media-outside.png")
    inside = (folder / "an image.png").as_uri()
    assert "allowed_local_media_path" in refusal(serve(make_llm(tiny_vlm())), inside)
    client = serve(make_llm(tiny_vlm(), allowed_local_media_path=str(folder)))
    assert ask(client, inside)[0] == 200
    paths = (
        "-outside.png",
        "/../media-outside.png",
        "/%2E%2E/media-outside.png",
        "/link.png",
        "/absent.png",
        "",
        "/%00",
    )
    assert len({refusal(client, folder.as_uri() + path) for path in paths}) == 1
    assert "must start with" in refusal(client, str(folder / "an image.png"))


@pytest.mark.long
def test_smolvlm_answers_about_a_drawn_picture_as_in_transformers(real_vlm, make_llm):
    image = PIL.Image.new("RGB", (400, 190), "white")
    PIL.ImageDraw.Draw(image).ellipse((130, 25, 270, 165), "red")
    settings = {"size": {"longest_edge": 1024}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is in the picture?"}],
        }
    ]
    (ours,) = make_llm(real_vlm, mm_processor_kwargs=settings).chat(
        messages, onefit.SamplingParams(temperature=0, max_tokens=16), use_tqdm=False
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(real_vlm)
    processor = transformers.Idefics3Processor(
        vision.Idefics3ImageProcessorPil.from_pretrained(real_vlm, **settings), tokenizer, 64, tokenizer.chat_template
    )
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(real_vlm, dtype=torch.float32)
    assert (
        ours.prompt_token_ids + ours.outputs[0].token_ids
        == model.generate(**inputs, do_sample=False, max_new_tokens=16)[0].tolist()
    )
    assert "red" in ours.outputs[0].text
