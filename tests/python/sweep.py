"""Seeded random jobs, each held to transformers and PEFT: a shape, a method, ragged rows and a budget.

A new family joins through `SHAPES`, a new weight format through `WEIGHTS`, and a new objective through `METHODS`.
"""

import json
import math
import random
import re
from dataclasses import dataclass
from pathlib import Path

import bitsandbytes.functional as bnb
import fp8_rounding
import grouped_files
import oracle
import peft
import tiny
import torch
import transformers
from packing import is_projection
from safetensors import safe_open
from safetensors.torch import save_file

import onefit

MODELS = Path(__file__).parents[2] / "models"
SHAPES = (
    *("llama-3.1-8b", "qwen3-0.6b", "llama-3.2-1b", "qwen2-0.5b", "gemma-2-2b", "phi-3-mini", "opt-350m"),
    *("gemma-3-27b", "qwen3-4b", "gpt2", "mistral-7b", "smollm3-3b", "smollm2-135m", "lfm2-1.2b"),
    *("gemma-4-e4b", "gemma-4-31b", "granite-3.3-2b", "ministral-3-3b", "olmo-2-1b", "olmo-3-7b"),
    *("qwen3.5-0.8b", "qwen3.5-27b"),
    *("qwen3-30b-a3b", "gpt-oss-20b", "granite-3.1-1b-a400m", "qwen3.5-35b-a3b", "gemma-4-26b-a4b"),
    "granite-4.0-350m",
)
WEIGHTS = ("lora", "qlora", "full", "grouped", "fp8")
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
GROUPED = tuple(
    grouped_files.Scheme(*fields)
    for fields in [("awq", 128), ("gptq", 128, True, "shared"), ("w4a16", 32), ("gptq_v2", 64), ("w4a16", -1, True)]
)
GIB = 2**30

# These keep a job to seconds, and let several share a card. Full training writes twelve bytes a parameter.
_MOST_EMBEDDING = {"lora": 526e6, "qlora": 526e6, "grouped": 526e6, "fp8": 526e6, "full": 70e6}
_WIDEST_IN_FULL = 2560
_MOST_TOKENS = 6000
_MOST_BUDGET = 6 * GIB
_MOST_EXPERTS = 12
_GROUP = 4  # GRPO's completions for a prompt
_COPIES = {"grpo": _GROUP, "rloo": _GROUP, "dpo": 2, "kto": 2, "orpo": 2, "reward": 2}  # of a row
_NO_CLASSIFIER = ("gemma4_text", "granite", "granitemoe", "granitemoehybrid", "lfm2", "qwen3_5_moe_text")


@dataclass(frozen=True)
class Job:
    seed: int
    shape: str  # A folder of models/.
    layers: int
    method: str
    weights: str  # In generation, "full" is the bare base.
    rank: int
    lengths: tuple[int, ...]
    dtype: str = "bfloat16"
    budget: float = 1.0  # From 0, the least that the plan allows, to 1, all that it would like.
    steps: int = 1  # A second must overwrite the first one's gradient.
    narrow: bool = False  # With the widths of a tiny model, for a CPU.

    @classmethod
    def draw(cls, seed, narrow=False):
        """Shapes and methods take turns, so that a few dozen seeds cover every pair."""
        choose = random.Random(seed)
        turn, index = divmod(seed, len(SHAPES))
        shape, method = SHAPES[index], list(METHODS)[(turn + index) % len(METHODS)]
        config = transformers.AutoConfig.from_pretrained(MODELS / shape).get_text_config()
        method = "sft" if method == "reward" and config.model_type in _NO_CLASSIFIER else method
        weights = choose.choice([each for each in WEIGHTS if each != "full" or config.hidden_size <= _WIDEST_IN_FULL])
        longest = 60 if narrow else min(2000, config.max_position_embeddings - 48)
        lengths = []
        for _ in range(choose.choice((1, 2, 3, 5, 8, 16, 24))):
            short = round(math.exp(choose.uniform(math.log(2), math.log(longest))))
            length = choose.choice((short, short, choose.randint(2, longest), choose.choice((2, longest))))
            if (sum(lengths) + length) * _COPIES.get(method, 1) <= _MOST_TOKENS or not lengths:
                lengths.append(length)
        half = random.Random(-seed - 1).choice(("bfloat16", "bfloat16", "float16"))
        return cls(
            seed,
            shape,
            layers=2 if config.hidden_size > 4096 or weights == "full" else choose.randint(2, 4),
            method=method,
            weights=weights,
            rank=choose.choice((1, 4, 8, 16, 20, 64)),
            lengths=tuple(lengths),
            # bitsandbytes' GPU kernel breaks a few ties between codes another way, which fp32's tolerance would show.
            dtype="float32" if weights != "qlora" and choose.random() < 0.12 else half,
            budget=choose.choice((0, choose.random(), 1)),
            steps=choose.randint(1, 2),
            narrow=narrow,
        )

    def __str__(self):
        return f"{self.seed}-{self.shape}-{self.method}-{self.weights}"

    def config(self):
        fields = json.loads((MODELS / self.shape / "config.json").read_text())
        fields = fields.get("text_config", fields)
        kinds = ["sliding_attention", "full_attention"] * 2
        # Both kinds of layer come within the first two.
        fields |= {
            "gemma3_text": {"sliding_window_pattern": 2},
            "smollm3": {"no_rope_layer_interval": 2},
            "olmo3": {"layer_types": kinds[: self.layers]},
            "gemma4_text": {"layer_types": kinds[: self.layers]},
            "qwen3_5_text": {"layer_types": None, "full_attention_interval": 2},
            "qwen3_5_moe_text": {"layer_types": None, "full_attention_interval": 2},
            "gpt_oss": {"layer_types": kinds[: self.layers]},
            "granitemoehybrid": {"layer_types": ["attention"] * self.layers},
            "lfm2": {"full_attn_idxs": [1]},
        }.get(fields["model_type"], {})
        fields |= {"num_hidden_layers": self.layers, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        fields.pop("quantization_config", None)
        fields |= {name: _MOST_EXPERTS for name in ("num_experts", "num_local_experts") if fields.get(name)}
        if "router_aux_loss_coef" in fields or fields["model_type"] == "qwen3_5_moe_text":
            fields["router_aux_loss_coef"] = 0.0
        # Among millions of ReLUs a few are on in one rounding and off in another, which moves a gradient by over 1e-4.
        # A reward model's comes from so few tokens that in 16 bits such flips are most of its error, and mere luck.
        shows_flips = self.dtype == "float32" or self.method == "reward"
        if fields.get("activation_function") == "relu" and shows_flips and not self.narrow:
            fields["activation_function"] = "gelu"
        if fields.get("num_kv_shared_layers"):
            fields |= {"num_hidden_layers": self.layers + 1, "num_kv_shared_layers": self.layers - 1}
            fields["layer_types"] = kinds[:2] + kinds[1 - self.layers :]
        if self.narrow:
            widths = {"hidden_size": 128, "intermediate_size": 192, "ffn_dim": 192, "word_embed_proj_dim": 64}
            widths |= {"n_embd": 128, "n_head": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
            widths |= {"sliding_window": 16, "vocab_size": 300, "block_ff_dim": 192, "global_head_dim": 64}
            widths |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
            widths |= {
                "moe_intermediate_size": 64,
                "shared_expert_intermediate_size": 64,
                "shared_intermediate_size": 192,
            }
            fields |= {name: width for name, width in widths.items() if name in fields}
        config = transformers.AutoConfig.for_model(**fields)
        config.vocab_size = min(config.vocab_size, int(_MOST_EMBEDDING[self.weights] / config.hidden_size) // 8 * 8)
        if hasattr(config, "vocab_size_per_layer_input"):
            config.vocab_size_per_layer_input = config.vocab_size
        return config


def quantise_in_place(model):
    """Gives the projections, and each stack of experts as one matrix, the values that NF4 leaves."""
    for name, weight in model.named_parameters():
        is_stack = weight.ndim == 3 and ".experts." in name
        if is_stack or (
            is_projection(name, weight) and not name.endswith(("mlp.gate.weight", "router.weight", "_bias"))
        ):
            matrix = weight.data.mT if model.config.model_type == ("gpt_oss" if is_stack else "gpt2") else weight.data
            rows = matrix.bfloat16().contiguous().view(1, -1)
            codes, state = bnb.quantize_4bit(rows, quant_type="nf4", compress_statistics=True)
            state.dtype = torch.float32
            matrix.copy_(bnb.dequantize_4bit(codes, state).view(matrix.shape))


class Trial:
    """A job's files, and the model that they hold as transformers and PEFT compute it."""

    def __init__(self, job, folder, device):
        self.job, self.folder, self.device = job, folder, device
        self.config = job.config()
        self.ids = oracle.random_ids(job.lengths, job.seed, self.config.vocab_size)
        self.adapter = None if job.weights == "full" else folder / "adapter"
        self.is_packed = False  # Whether onefit reads quantised files.

    def write_files(self):
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16)
        tiny.randomise(model, self.job.seed, calm=True)
        for name, weight in model.named_parameters():
            weight.data *= self._calming(name)
        if "gemma" in self.config.model_type:  # Its scaled, tied embedding would predict each token again.
            model.get_input_embeddings().weight.data *= 0.3
        model.save_pretrained(self.folder / "model")
        if self.job.weights == "grouped":
            self._pack_in_groups()
        elif self.job.weights == "fp8" and self.job.seed % 3 == 2 and not oracle.has_experts(model):
            self._pack_in_blocks(model)
        if self.adapter:
            torch.manual_seed(self.job.seed)
            lora = peft.LoraConfig(r=self.job.rank, lora_alpha=16, target_modules="all-linear")
            if oracle.has_experts(model):
                lora.target_parameters = oracle.EXPERTS
            model = peft.get_peft_model(model, lora)
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(weight, std=0.02 * self.job.rank**0.5 * self._calming(name))
            model.save_pretrained(self.adapter, save_embedding_layers=False)

    def _calming(self, name):
        """A factor for a weight or its adapter, lest FP8's rounding grow until the tolerance means nothing.

        Sharp attention magnifies it. So does DeltaNet with routers, unless the branches are as small as the embedding.
        """
        if self.job.weights != "fp8":
            return 1
        ends_branch = re.search(r"\.(o_proj|out_proj|down_proj|experts\.lora_B)\b", name)
        if ends_branch and self.config.model_type == "qwen3_5_moe_text":
            return 0.04
        return 0.5 if name.endswith("q_proj.weight") else 1

    def _pack_in_groups(self):
        """The model's folder gets the values that the packed one stands for."""
        folder, scheme = self.folder / "model", GROUPED[self.job.seed % len(GROUPED)]

        def is_linear(name, weight):
            is_router = "router" in name or ".gate." in name
            return is_projection(name, weight) and name.endswith("weight") and len(weight) % 8 == 0 and not is_router

        if any(".experts." in name for name in oracle.saved_weights(folder)):
            scheme = grouped_files.Scheme(scheme.files, scheme.group, scheme.symmetric)  # They take no desc_act.
        stored, values = grouped_files.quantised(folder, scheme, grouped_files.by_hand, is_linear, self.device)
        grouped_files.with_config(folder, self.folder / "packed", stored, scheme.config())
        save_file(values, folder / "model.safetensors", {"format": "pt"})
        self.is_packed = True

    def _pack_in_blocks(self, model):
        stored = oracle.saved_weights(self.folder / "model")
        for name, module in fp8_rounding.quantised_modules(model).items():
            weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
            codes, _, scales = fp8_rounding.in_blocks(weight)
            stored |= {f"{name}.weight": codes.contiguous().cpu(), f"{name}.weight_scale_inv": scales.cpu()}
        config = transformers.FineGrainedFP8Config().to_dict()
        grouped_files.with_config(self.folder / "model", self.folder / "packed", stored, config)
        self.is_packed = True

    def reference(self, dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.folder / "model", dtype=dtype, attn_implementation="eager", device_map=self.device
        )
        if self.job.weights == "qlora":
            quantise_in_place(model)
        if self.job.weights == "fp8":
            rounds_activations = fp8_rounding.multiplies_in_fp8(self.device, self.job.dtype)
            fp8_rounding.quantise_in_place(model, rounds_activations, has_blocks=self.is_packed)
        if self.adapter:
            model = peft.PeftModel.from_pretrained(model, self.adapter, is_trainable=True)
        return model.eval()

    def logprobs(self, model, ids, start=1):
        """Of the tokens from `start` on."""
        ids = torch.tensor(ids, device=self.device)
        logits = model(ids[None], logits_to_keep=len(ids) - start + 1).logits[0, :-1].float()
        return -torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none")

    def planned(self, make):
        """`make(model, **options)` under the job's budget."""

        def with_budget(budget):
            quantization = {"qlora": NF4, "fp8": {"quant_method": "fp8"}}.get(self.job.weights)
            folder = self.folder / ("packed" if self.is_packed else "model")
            is_reward = self.job.method == "reward"
            auto = onefit.AutoModelForSequenceClassification if is_reward else onefit.AutoModelForCausalLM
            model = auto.from_pretrained(folder, quantization_config=quantization)
            if self.adapter:
                model = onefit.PeftModel.from_pretrained(model, self.adapter, is_trainable=True)
            return make(model, device=self.device, dtype=self.job.dtype, memory_budget=budget, wait_for_memory=120)

        try:
            with with_budget(_MOST_BUDGET) as roomy:
                plan = oracle.planned(roomy)
        except onefit.DoesNotFit as refusal:
            (plan,) = refusal.plan.devices.values()
        return with_budget(plan.minimum + int(self.job.budget * max(0, plan.total - plan.minimum)))

    def train(self, trainer_class, rows, batch_size, **options):
        """The gradient of the last step. The weights do not move."""
        options |= oracle.QUIET | oracle.KEEP_GRADIENT | {"max_steps": self.job.steps, "learning_rate": 0.0}
        options |= {"train_dataset": rows, "per_device_train_batch_size": batch_size, "output_dir": self.folder / "out"}
        with self.planned(lambda model, **placement: trainer_class(model, **options, **placement)) as trainer:
            trainer.train()
        self.trainer = trainer
        return oracle.our_gradients(self.folder / "out", self.job.steps)

    def gradient_of(self, terms):
        """For a model, the gradient of -sum(weight * logprob) over each (ids, start, weight)."""
        return self.gradient_of_losses(
            lambda model: (-weight * self.logprobs(model, ids, start).sum() for ids, start, weight in terms),
            max(abs(weight) for *_, weight in terms),
        )

    def gradient_of_losses(self, losses, largest_weight):
        """The same for the sum of `losses(model)`."""
        # A loss scale, without which fp16's gradient would underflow and so widen the tolerance.
        scale = 2.0 ** -math.ceil(math.log2(largest_weight))

        def gradient(model):
            for loss in losses(model):
                (scale * loss).backward()
            return {name: each / scale for name, each in oracle.torch_gradients(model).items()}

        return gradient


# A method runs the job in onefit. It returns named tensors, and a function that gets the same from a torch model.


def _sft(trial):
    targets = sum(len(ids) - 1 for ids in trial.ids)
    ours = trial.train(onefit.SFTTrainer, [{"input_ids": ids} for ids in trial.ids], len(trial.ids), max_length=None)
    return ours, trial.gradient_of([(ids, 1, 1 / targets) for ids in trial.ids])


def _pairs(trial):
    choose = random.Random(trial.job.seed)
    pairs = []
    for ids in trial.ids:
        split = choose.randint(1, len(ids) - 1)
        rejected = choose.choices(range(trial.config.vocab_size), k=choose.randint(1, len(ids) - split))
        pairs.append({"prompt": ids[:split], "chosen": ids[split:], "rejected": rejected})
    return pairs


def _opposed(pairs, slope):
    sides = (("chosen", slope), ("rejected", -slope))
    return [(pair["prompt"] + pair[side], len(pair["prompt"]), weight) for pair in pairs for side, weight in sides]


def _ending_at_random(trial):
    bias = {trial.config.eos_token_id: math.log(trial.config.vocab_size / 12)}
    return {"max_completion_length": 40, "generation_kwargs": {"logit_bias": bias}}


def _dpo(trial):
    """The policy still equals the reference, where the slope of the sigmoid loss is half of beta.

    The oracle takes the margin as zero, while onefit's two passes round apart, by a nat or so in 2,000 tokens. Beta is
    small so that this does not pass for an error of the gradient; a wrong reference would still show.
    """
    pairs, beta = _pairs(trial), 0.01
    ours = trial.train(onefit.DPOTrainer, pairs, len(pairs), max_length=None, beta=beta)
    return ours, trial.gradient_of(_opposed(pairs, beta / 2 / len(pairs)))


def _kto(trial):
    """As in DPO, but each side is a row, whose loss has a slope of a quarter of beta."""
    pairs, beta = _pairs(trial), 0.01
    ours = trial.train(onefit.KTOTrainer, pairs, 2 * len(pairs), beta=beta)
    return ours, trial.gradient_of(_opposed(pairs, beta / 4 / (2 * len(pairs))))


def _orpo(trial):
    pairs, beta = _pairs(trial), 0.5
    ours = trial.train(onefit.ORPOTrainer, pairs, len(pairs), beta=beta)
    targets = sum(len(ids) - 1 for ids in trial.ids)

    def losses(model):
        for pair in pairs:
            chosen, rejected = (trial.logprobs(model, pair["prompt"] + pair[side]) for side in ("chosen", "rejected"))
            means = torch.stack([each[len(pair["prompt"]) - 1 :].mean() for each in (chosen, rejected)])
            log_odds = means - (-means.exp()).log1p()
            yield -chosen.sum() / targets - beta * (log_odds[0] - log_odds[1]).sigmoid().log() / len(pairs)

    return ours, trial.gradient_of_losses(losses, 1 / targets)


def _reward(trial):
    """A wide margin makes the loss's slope one. The oracle puts onefit's head on the inputs of the language model's."""
    pairs = [pair | {"margin": 40} for pair in _pairs(trial)]
    for pair in pairs:  # Zero is padding.
        pair |= {side: [token or 1 for token in pair[side]] for side in ("chosen", "rejected")}
    name = "base_model.model.score.weight" if trial.adapter else "score.weight"
    if trial.adapter:
        width = getattr(trial.config, "word_embed_proj_dim", trial.config.hidden_size)
        tensors = {key: each.clone() for key, each in oracle.saved_weights(trial.adapter).items()}
        score = (torch.randn(1, width) / 50).bfloat16().float()
        save_file(tensors | {name: score}, trial.adapter / "adapter_model.safetensors")
    ours = trial.train(onefit.RewardTrainer, pairs, len(pairs))
    if trial.adapter:
        save_file(tensors, trial.adapter / "adapter_model.safetensors")
    with safe_open(next((trial.folder / "out").glob("checkpoint-*/*model.safetensors")), "pt") as file:
        stored = file.get_tensor(name)

    def gradient(model):
        head, inputs = model.get_output_embeddings(), []
        head.weight.requires_grad &= head.weight is model.get_input_embeddings().weight
        head.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, -1]))
        score = stored.to(trial.device, head.weight.dtype, copy=True).requires_grad_()
        for ids, _, sign in _opposed(pairs, 1):
            model(torch.tensor([ids], device=trial.device), logits_to_keep=1)
            (-sign * score @ inputs.pop()).sum().backward()
        return {
            key: each / len(pairs) for key, each in (oracle.torch_gradients(model) | {name: score.grad.float()}).items()
        }

    return ours, gradient


def _distillation(trial):
    """The teacher is a narrow Llama, and the oracle is given the completions that onefit sampled."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=trial.config.vocab_size, max_position_embeddings=4096, **sizes)
    with torch.device(trial.device):
        teacher = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tiny.randomise(teacher, trial.job.seed)
    teacher.save_pretrained(trial.folder / "teacher")
    beta = random.Random(trial.job.seed).choice((0.0, 0.5, 1.0))
    options = {"teacher_model": trial.folder / "teacher", "beta": beta} | _ending_at_random(trial)
    ours = trial.train(onefit.DistillationTrainer, [{"prompt": ids} for ids in trial.ids], len(trial.ids), **options)
    samples = trial.trainer._latest.samples
    targets = sum(len(sample.ids) for sample in samples)

    def losses(model):
        load = transformers.AutoModelForCausalLM.from_pretrained
        frozen = load(trial.folder / "teacher", dtype=model.dtype, device_map=trial.device).requires_grad_(False)
        for sample in samples:
            ids = torch.tensor([sample.prompt + sample.ids[:-1]], device=trial.device)
            p, q = (
                each(ids, logits_to_keep=len(sample.ids)).logits.float().log_softmax(-1) for each in (model, frozen)
            )
            mixture = torch.logaddexp(p, q) - math.log(2)
            pairs = {0.0: [(q, p)], 0.5: [(q, mixture), (p, mixture)], 1.0: [(p, q)]}[beta]
            yield sum((first.exp() * (first - second)).sum() for first, second in pairs) / len(pairs) / targets

    return ours, trial.gradient_of_losses(losses, 1 / targets)


def _train_on_groups(trial, trainer_class):
    """Also returns the completions that onefit sampled, for the oracle."""
    sampled = []

    def place_in_group(prompts, completion_ids, **_):
        sampled[:] = zip(prompts, completion_ids, strict=True)
        return [float(index % _GROUP) ** 2 for index in range(len(prompts))]

    options = {"reward_funcs": place_in_group, "num_generations": _GROUP} | _ending_at_random(trial)
    return trial.train(
        trainer_class, [{"prompt": ids} for ids in trial.ids], _GROUP * len(trial.ids), **options
    ), sampled


def _rloo(trial):
    ours, sampled = _train_on_groups(trial, onefit.RLOOTrainer)
    rewards = [place**2 for place in range(_GROUP)]
    weights = [(reward - (sum(rewards) - reward) / (_GROUP - 1)) / len(sampled) for reward in rewards]
    return ours, trial.gradient_of(
        [
            (prompt + completion, len(prompt), weights[index % _GROUP])
            for index, (prompt, completion) in enumerate(sampled)
        ]
    )


def _grpo(trial):
    ours, sampled = _train_on_groups(trial, onefit.GRPOTrainer)
    rewards = torch.arange(_GROUP).double() ** 2
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).tolist()
    targets = sum(len(completion) for _, completion in sampled)
    return ours, trial.gradient_of(
        [
            (prompt + completion, len(prompt), advantages[index % _GROUP] / targets)
            for index, (prompt, completion) in enumerate(sampled)
        ]
    )


def _generate(trial):
    """Each prompt is scored in prefill, and then decoded from in a batch that shrinks."""
    choose = random.Random(trial.job.seed)
    limits = {"max_model_len": max(trial.job.lengths) + 48, "use_tqdm_on_load": False}
    each = {"seed": trial.job.seed, "n": 2, "logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
    params = [onefit.SamplingParams(max_tokens=choose.randint(24, 48), **each) for _ in trial.ids]
    with trial.planned(lambda model, **placement: onefit.LLM(model, **limits, **placement)) as llm:
        outputs = llm.generate(trial.ids, params, use_tqdm=False)
    samples = [(output, completion) for output in outputs for completion in output.outputs]
    decoded = torch.cat([oracle.drawn_logprobs(completion) for _, completion in samples])
    prefilled = torch.cat([oracle.prompt_logprobs(output) for output, _ in samples])

    @torch.no_grad()
    def logprobs(model):
        parts = [
            trial.logprobs(model, output.prompt_token_ids + completion.token_ids).tensor_split(
                [len(output.prompt_token_ids) - 1]
            )
            for output, completion in samples
        ]
        prefilled, decoded = (torch.cat(each) for each in zip(*parts, strict=True))
        return {"decoded": decoded, "all": torch.cat([prefilled, decoded])}

    return {"decoded": decoded, "all": torch.cat([prefilled, decoded])}, logprobs


METHODS = {"sft": _sft, "grpo": _grpo, "dpo": _dpo, "generate": _generate}
METHODS |= {"rloo": _rloo, "kto": _kto, "orpo": _orpo, "reward": _reward, "distillation": _distillation}
