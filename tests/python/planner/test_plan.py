"""The plan is exact, and a run that was admitted stays inside it."""

import gc
import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny
from oracle import assert_exact, logged, planned, resident_bytes, used
from paths import MODELS

import onefit
from onefit import DoesNotFit, LoraConfig, OnefitError

MIB, GIB = 2**20, 2**30
LORA = LoraConfig(r=16, target_modules="all-linear")
TO_THE_LIMIT = {"generation_kwargs": {"ignore_eos": True}}

lora_and_full = pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])


@pytest.fixture(autouse=True)
def poison(monkeypatch):
    monkeypatch.setenv("ONEFIT_POISON", "1")


@pytest.fixture
def without_weights(tiny_model, tmp_path):
    """A model of which no weight can be read."""
    return shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))


def fill_the_cache(llm):
    """As many sequences as can run, each to the full length, asking for all that a request can."""
    settings = llm.plan.settings
    prompts = oracle.random_ids([2] * settings["max_num_seqs"])
    asks = {"logprobs": 20, "prompt_logprobs": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    outputs = oracle.generate(llm, prompts, max_tokens=None, ignore_eos=True, **asks)
    lengths = {len(each.prompt_token_ids + each.outputs[0].token_ids) for each in outputs}
    assert lengths == {settings["max_model_len"]}


@lora_and_full
@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_the_minimum_runs_the_worst_case_and_one_byte_less_is_refused(
    tiny_model, without_weights, device, tmp_path, method, lora
):
    lengths = [10] * 19 + [200]

    def make_trainer(model, budget):
        options = oracle.IN_ORDER | {"lora": lora, "memory_budget": budget, "num_train_epochs": 1}
        if method == "sft":
            return oracle.sft_trainer(model, oracle.random_rows(lengths), tmp_path, device, **options)
        prompts = oracle.random_ids(lengths)
        return oracle.grpo_trainer(model, oracle.id_sum, prompts, tmp_path, device, **TO_THE_LIMIT, **options)

    minimum = planned(make_trainer(tiny_model(), None)).minimum
    with make_trainer(tiny_model(), minimum) as trainer:
        assert used(trainer)["arena"] == 0
        trainer.train()
        trainer.save_merged(tmp_path / "merged")
        assert trainer.state.epoch == 1
        assert planned(trainer).total == minimum
        assert_exact(trainer)

    with pytest.raises(DoesNotFit, match="which is 1 B more") as refusal:
        make_trainer(without_weights, minimum - 1)
    assert not refusal.value.plan.fits
    assert planned(refusal.value).minimum == planned(refusal.value).total == minimum


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_generation_grows_to_its_plan_and_no_further(tiny_model, device, tmp_path, share):
    options = {"max_model_len": 64, "max_num_seqs": 12}
    with oracle.engine(tiny_model(), device, **options) as llm:
        free = planned(llm)
        assert used(llm)["arena"] < free.arena
    budget = free.minimum + int(share * (free.total - free.minimum))
    with oracle.engine(tiny_model(), device, memory_budget=budget, **options) as llm:
        fill_the_cache(llm)
        fill_the_cache(llm)  # Now prompts are read while every page is there.
        llm._engine.save(tmp_path, merged=True)  # Under the smallest budget that is the largest phase.
        assert_exact(llm)


def test_generation_is_refused_one_byte_under_its_minimum(tiny_model, without_weights, device):
    with oracle.engine(tiny_model(), device) as llm:
        minimum = planned(llm).minimum
        assert llm.plan.settings["max_model_len"] == 512
    with oracle.engine(tiny_model(), device, memory_budget=minimum) as llm:
        assert 256 <= llm.plan.settings["max_model_len"] < 512
    with pytest.raises(DoesNotFit):
        oracle.engine(without_weights, device, memory_budget=minimum - 1)


@pytest.mark.parametrize("seed", range(len(tiny.FAMILIES)))
def test_no_batch_goes_above_the_plan_and_no_budget_changes_the_result(tiny_model, device, tmp_path, seed):
    draw = random.Random(seed)
    folder = tiny_model(tiny.FAMILIES[seed % len(tiny.FAMILIES)])
    lengths = [draw.randint(5, draw.choice([8, 60, 200])) for _ in range(draw.randint(4, 14))]
    rows = oracle.random_rows(lengths, seed, unlabelled=draw.choice([0, 4]))
    options = {
        "lora": draw.choice([None, LORA, LoraConfig(r=5, lora_dropout=0.2)]),
        "per_device_train_batch_size": draw.randint(1, 6),
        "gradient_accumulation_steps": draw.randint(1, 2),
        "packing": draw.random() < 0.3,
        "max_length": 160,
        "max_steps": 4,
        "learning_rate": 1e-3,
    }
    with oracle.sft_trainer(folder, rows, tmp_path, device, **options) as free:
        free.train()
    budget = draw.randint(planned(free).minimum, planned(free).total)
    with oracle.sft_trainer(folder, rows, tmp_path, device, memory_budget=budget, **options) as trainer:
        trainer.train()
        trainer.evaluate(rows[: draw.randint(1, 4)])
        limit = trainer.plan.settings["max_model_len"]
        prompts = oracle.random_ids([draw.randint(1, limit - 1) for _ in range(draw.randint(1, 9))])
        oracle.generate(trainer.llm, prompts, n=2, max_tokens=5, prompt_logprobs=draw.choice([None, 3]))
        trainer.save_merged(tmp_path / "merged")
        assert_exact(trainer)
    for name in ("loss", "grad_norm"):
        assert logged(trainer, name) == pytest.approx(logged(free, name), rel=1e-4)


@lora_and_full
def test_grpo_takes_the_larger_of_its_phases_and_not_their_sum(tiny_model, device, tmp_path, lora):
    prompts = oracle.random_ids([40, 33])
    options = TO_THE_LIMIT | {"lora": lora, "max_steps": 2, "max_completion_length": 40}
    with oracle.grpo_trainer(tiny_model(), oracle.id_sum, prompts, tmp_path, device, **options) as trainer:
        trainer.train()
        trainer.save_merged(tmp_path / "merged")
        assert_exact(trainer)
    assert planned(trainer).phases.keys() == {"generate", "train", "load_and_save"}


def test_evaluation_has_one_peak_and_one_loss_however_many_rows(tiny_model, device, tmp_path):
    rows = oracle.random_rows([30, 5, 12, 9, 21, 4, 17, 8])
    expected = oracle.torch_loss(oracle.torch_model(tiny_model()), rows).item()
    options = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 64}
    with oracle.sft_trainer(tiny_model(), rows, tmp_path, device, **options) as trainer:
        few, peak = trainer.evaluate(rows)["eval_loss"], used(trainer)["peak"]
        many = trainer.evaluate(rows * 100)["eval_loss"]
        assert used(trainer)["peak"] == peak
    assert [few, many] == pytest.approx([expected] * 2, abs=1e-4)


def test_longer_rows_are_evaluated_if_the_plan_has_room_and_refused_if_not(tiny_model, device, tmp_path):
    longer = oracle.random_rows([40, 11])
    expected = oracle.torch_loss(oracle.torch_model(tiny_model()), longer).item()
    with oracle.sft_trainer(tiny_model(), oracle.random_rows([20] * 4), tmp_path, device) as trainer:
        assert trainer.evaluate(longer)["eval_loss"] == pytest.approx(expected, abs=1e-4)
        with pytest.raises(OnefitError, match="max_model_len=512"):
            trainer.evaluate(oracle.random_rows([512]))


def test_a_merge_takes_the_same_extra_memory_at_any_depth_and_changes_nothing(tiny_model, device, tmp_path):
    rows, prompts = oracle.random_rows([40, 25]), oracle.random_ids([9])
    extra = set()
    for layers in (2, 16):
        options = {"lora": LORA, "max_steps": 2, "learning_rate": 1e-2}
        budget = planned(oracle.sft_trainer(tiny_model(layers=layers), rows, tmp_path, device, **options)).total
        with oracle.sft_trainer(
            tiny_model(layers=layers), rows, tmp_path, device, memory_budget=budget, **options
        ) as trainer:
            trainer.train()
            before = oracle.our_logprobs(trainer.llm, prompts[0])
            trainer.save_merged(tmp_path / f"merged{layers}")
            assert oracle.our_logprobs(trainer.llm, prompts[0]).equal(before)
            first_loss = logged(trainer, "loss")[0]
            trainer.train()
            assert logged(trainer, "loss")[0] < first_loss
            assert_exact(trainer)
        plan = planned(trainer)
        staying = sum(plan.parts[part] for part in ("weights", "adapter", "gradients", "optimizer"))
        extra.add(plan.phases["load_and_save"] - staying)
    assert len(extra) == 1


def test_prompt_log_probabilities_at_full_length_are_whole_with_a_warm_cache(tiny_model, device):
    with oracle.engine(tiny_model(), device, max_model_len=200) as llm:
        minimum = planned(llm).minimum
    (ids,) = oracle.random_ids([199])
    with oracle.engine(tiny_model(), device, max_model_len=200, memory_budget=minimum) as llm:
        first, second = oracle.our_logprobs(llm, ids), oracle.our_logprobs(llm, ids)
        assert used(llm)["peak"] <= planned(llm).arena
    assert first.equal(second)
    oracle.assert_close(first, oracle.torch_logprobs(oracle.torch_model(tiny_model()), ids))


def test_a_neighbour_changes_neither_the_plan_nor_the_report(tiny_model, device):
    weights = 4 * oracle.torch_model(tiny_model(vocab=320)).num_parameters()
    with oracle.engine(tiny_model(vocab=320), device) as llm:
        alone = llm.plan.to_dict(), used(llm)["parts"]["weights"], used(llm)["arena"]
    with (
        oracle.engine(MODELS / "qwen2-tiny", device, load_format="dummy", max_model_len=4096, max_num_seqs=32),
        oracle.engine(tiny_model(vocab=320), device) as llm,
    ):
        assert (llm.plan.to_dict(), used(llm)["parts"]["weights"], used(llm)["arena"]) == alone
    assert alone[1] == pytest.approx(weights, abs=1024)


def test_the_second_device_alone_is_used_and_reports_the_true_weights(tiny_model, tmp_path):
    lora = LoraConfig(r=16, lora_alpha=64, lora_dropout=0.05, target_modules=["gate_proj", "up_proj", "down_proj"])
    folder = tiny_model("llama3", vocab=320)
    model = onefit.get_peft_model(onefit.AutoModelForCausalLM.from_pretrained(folder), lora)
    options = {"gpu_memory_utilization": 0.5, "enable_prefix_caching": True, "max_model_len": 256}
    options |= {"enable_lora": True, "max_lora_rank": 16}
    with onefit.LLM(model.name_or_path, device="cpu:1", dtype="auto", **options) as llm:
        assert list(llm.memory()) == list(llm.plan.devices) == ["cpu:1"]
        assert used(llm)["parts"]["weights"] == pytest.approx(4 * oracle.torch_model(folder).num_parameters(), abs=1024)

    rows = oracle.random_rows([20, 9])
    with oracle.sft_trainer(
        model, rows, tmp_path, "cpu:1", max_steps=2, save_strategy="steps", save_steps=1
    ) as trainer:
        trainer.train()
        trainer.evaluate(rows)
        trainer.train(tmp_path / "checkpoint-1")
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(oracle.greedy, trainer.llm, [[1, 2]]).result() == oracle.greedy(trainer.llm, [[1, 2]])
        assert list(trainer.memory()) == ["cpu:1"]


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "cpu:-1", "cpu:", "cpu:1x"])
def test_a_device_that_is_not_there_is_refused(tiny_model, name):
    with pytest.raises(OnefitError, match=name):
        oracle.engine(tiny_model(), name)


def test_closing_gives_all_memory_back_with_no_garbage_collection(without_weights, device, tmp_path):
    shutil.copy(MODELS / "qwen2-tiny" / "config.json", without_weights)  # Its arena is large enough to be missed.

    def failing(**_):
        raise ZeroDivisionError

    def cycle(reward=oracle.id_sum, load_format="dummy"):
        options = {"load_format": load_format, "max_steps": 1, "max_completion_length": 2}
        trainer = oracle.grpo_trainer(without_weights, reward, [[1], [2]], tmp_path, device, **options)
        kept.append(trainer)
        assert planned(trainer).arena > 32 * MIB
        try:
            with trainer:
                trainer.train()
        finally:
            assert used(trainer)["arena"] == used(trainer)["peak"] == 0
        return resident_bytes() + used(trainer)["overhead"]

    kept = []
    gc.disable()
    try:
        first = cycle()
        with pytest.raises(OnefitError, match="safetensors"):
            cycle(load_format="auto")
        with pytest.raises(OnefitError, match="failing raised ZeroDivisionError"):
            cycle(reward=failing)
        assert max(cycle() for _ in range(17)) - first < 32 * MIB
    finally:
        gc.enable()


def crowd_trainer(tmp_path, device, **options):
    rows = oracle.random_rows([467, 300, 411, 120, 467, 256, 380, 450], vocab=151_665)
    options |= {"load_format": "dummy", "dtype": "auto", "max_steps": 1}
    return oracle.sft_trainer(MODELS / "qwen2-tiny", rows, tmp_path, device, **options)


@pytest.mark.parametrize("target", [None, "t4"])
def test_crowd_plans_under_512_mib_and_into_an_arena_of_128(tmp_path, target):
    free = planned(crowd_trainer(tmp_path, "cpu", target=target))
    assert free.total < 512 * MIB
    tight = planned(crowd_trainer(tmp_path, "cpu", target=target, memory_budget=free.overhead + 128 * MIB))
    assert tight.arena <= 128 * MIB


def test_a_t4_holds_qlora_of_8b_and_grpo_of_4b_in_fp16(tmp_path):
    def four_bits(name):
        nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        return onefit.AutoModelForCausalLM.from_pretrained(MODELS / name, quantization_config=nf4)

    options = {"target": "t4", "dtype": "auto", "lora": LORA}
    sft = oracle.sft_trainer(four_bits("llama-3.1-8b"), oracle.random_rows([2048] * 8), tmp_path, None, **options)
    options |= {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 256}
    prompts = oracle.random_ids([256] * 8)
    grpo = oracle.grpo_trainer(four_bits("qwen3-4b"), oracle.id_sum, prompts, tmp_path, None, **options)
    assert max(planned(sft).total, planned(grpo).total) <= 15095 * MIB
    assert planned(sft).parts["weights"] < 5.6 * GIB  # With the embedding and the head in fp32 it is 7.3.
    assert grpo.plan.settings["max_num_seqs"] == 64


def test_crowd_stays_small_on_a_large_card(tmp_path):
    assert planned(crowd_trainer(tmp_path, "cpu", target="h100")).arena < 512 * MIB


def test_crowd_runs_in_an_arena_of_128_mib(tmp_path, device):
    overhead = planned(crowd_trainer(tmp_path, device)).overhead
    with crowd_trainer(tmp_path, device, memory_budget=overhead + 128 * MIB) as trainer:
        trainer.train()
        assert used(trainer)["peak"] <= used(trainer)["arena"] <= 128 * MIB
    # Small random weights make every token about as likely as any other.
    assert logged(trainer, "loss") + logged(trainer, "entropy") == pytest.approx([11.93] * 2, abs=0.02)


@pytest.mark.parametrize("budget", [None, "68GiB"])
def test_32b_is_planned_from_its_config_alone(tmp_path, budget):
    options = {"target": "a100-80gb", "memory_budget": budget, "dtype": "auto", "max_completion_length": 768}
    options |= {"lora": LORA, "per_device_train_batch_size": 64, "num_generations": 8}
    prompts = oracle.random_ids([256] * 8)
    trainer = oracle.grpo_trainer(MODELS / "qwen2.5-32b", oracle.id_sum, prompts, tmp_path / "out", None, **options)
    parked = 152064 * 5120 * trainer.plan.settings.get("parked_embedding", 0)
    assert planned(trainer).parts["weights"] == pytest.approx(2 * (32_763_876_352 - parked), rel=1e-5)
    assert planned(trainer).total <= planned(trainer).budget
    assert not (tmp_path / "out").exists()
    with pytest.raises(OnefitError, match="only makes a plan"):
        trainer.train()


def test_each_remedy_in_a_refusal_fits(tmp_path):
    def make_trainer(**changes):
        options = {"target": "h100", "memory_budget": 10 * GIB, "max_length": 16384, "dtype": "float32"} | changes
        return oracle.sft_trainer(MODELS / "llama-3.2-1b", oracle.random_rows([16384]), tmp_path, None, **options)

    with pytest.raises(DoesNotFit, match=r"budget allows 10\.00 GiB; this run needs at least") as refusal:
        make_trainer()
    remedies = re.findall(r"(\w+)=(\S+) \(needs", str(refusal.value))
    assert [name for name, _ in remedies] == ["memory_budget", "dtype", "peft_config", "max_length"]
    for name, value in remedies:
        change = (
            {"lora": LoraConfig(target_modules="all-linear")} if name == "peft_config" else {name: json.loads(value)}
        )
        assert make_trainer(**change).plan.fits


@pytest.mark.parametrize("name", sorted(path.name for path in MODELS.iterdir() if path.is_dir()))
def test_every_real_config_can_be_planned(tmp_path, name):
    options = {"target": "h200", "dtype": "auto", "lora": LORA}
    trainer = oracle.sft_trainer(MODELS / name, oracle.random_rows([64]), tmp_path, None, **options)
    base = onefit.AutoModelForCausalLM.from_pretrained(MODELS / name)
    quantised = {"llama-3.1-8b-awq": 5.81e9, "gpt-oss-20b": 13.76e9, "gpt-oss-120b": 65.25e9}
    expected = quantised.get(name, 2 * base.num_parameters())
    assert planned(trainer).parts["weights"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("dtype", "slow"), [("auto", False), ("float32", True)])
def test_attention_with_no_fast_kernel_is_announced(caplog, dtype, slow):
    onefit.LLM(MODELS / "phi-3-mini", target="h100", dtype=dtype, max_model_len=512)
    assert ("no kernel on tensor cores" in caplog.text) == slow
