"""A script's flags and config files mean what they do under TRL's parser."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field

import pytest
import trl

import onefit
from onefit import ModelConfig, OnefitError, SFTConfig, TrlParser

FLAGS = """
    --name x --dataset-name rows --learning_rate 5e-7 --packing --eval_strategy no --report_to none --use_cpu
    --bf16 False --warmup_steps 0.1 --per_device_eval_batch_size 4 --no_remove_unused_columns --output_dir 2024
    --lr_scheduler_kwargs {"min_lr":0.5} --dtype bfloat16 --use_peft --lora_target_modules q_proj v_proj --lora_r 4
    --load_in_4bit --use_bnb_nested_quant
"""


@dataclass
class Own:
    name: str
    ratios: list[float] = field(default_factory=list, metadata={"help": "100%% of them"})


def parse(library, arguments, **options):
    classes = (Own, library.SFTConfig, library.ScriptArguments, library.ModelConfig)
    return library.TrlParser(classes).parse_args_and_config(arguments, **options)


def test_flags_and_a_file_give_what_they_give_in_trl(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SETTING", "before")
    path = tmp_path / "run.yaml"
    path.write_text("env: {A_SETTING: 7}\nratios: [0.5]\nlearning_rate: 1.0\nweight_decay: 1e-2\nlora_alpha: 9\n")
    ours = parse(onefit, ["--config", str(path), *FLAGS.split()])
    assert os.environ["A_SETTING"] == "7"
    theirs = parse(trl, ["--config", str(path), *FLAGS.split()])
    for index in (0, 2, 3):
        assert asdict(ours[index]) == asdict(theirs[index])
    given = ours[1].given()
    assert given.pop("report_to") == ["none"] and len(given) == 11
    assert given == {name: getattr(theirs[1], name) for name in given}
    lora, quantization = onefit.get_peft_config(ours[3]), onefit.get_quantization_config(ours[3])
    assert lora == onefit.LoraConfig.adopt(trl.get_peft_config(theirs[3]), rank_pattern=None, alpha_pattern=None)
    assert quantization == onefit.BitsAndBytesConfig.read(trl.get_quantization_config(theirs[3]))


def test_defaults_are_trls_but_for_the_dtype():
    assert asdict(ModelConfig()) == asdict(trl.ModelConfig()) | {"dtype": "auto"}
    assert asdict(onefit.ScriptArguments()) == asdict(trl.ScriptArguments())
    assert onefit.get_peft_config(ModelConfig()) is onefit.get_quantization_config(ModelConfig()) is None
    with pytest.raises(OnefitError, match="load_in_8bit"):
        onefit.get_quantization_config(ModelConfig(load_in_8bit=True))


@pytest.mark.parametrize(
    ("flags", "file", "message"),
    [
        ("--learning_rte 1", "", "Did you mean learning_rate?"),
        ("--deepspeed zero.json", "", "deepspeed='zero.json' is not supported"),
        ("", "lora_alpah: 1", "Did you mean lora_alpha?"),
        ("", "quite_another_thing: 1", "no option quite_another_thing"),
        ("", "max_steps: many", "max_steps='many'"),
        ("", "env: 3", "must hold lines"),
    ],
)
def test_a_wrong_option_is_refused_even_where_unknown_ones_may_pass(flags, file, message, tmp_path):
    (tmp_path / "run.yaml").write_text(f"name: x\n{file}")
    with pytest.raises(OnefitError, match=message):
        parse(onefit, [f"--config={tmp_path}/run.yaml", *flags.split()], fail_with_unknown_args=False)


def test_another_programs_settings_are_refused_named_or_returned(tmp_path, caplog):
    (tmp_path / "run.yaml").write_text("name: x\nnum_machines: 2")
    flags = ["--config", str(tmp_path / "run.yaml")]
    with pytest.raises(OnefitError, match="no option num_machines"):
        parse(onefit, flags)
    parse(onefit, flags, fail_with_unknown_args=False)
    assert "without effect: num_machines" in caplog.text
    assert parse(onefit, [*flags, "--other"], return_remaining_strings=True)[-1] == ["--num_machines", "2", "--other"]


def test_a_script_may_subclass_a_config_and_add_flags(closing, tiny_model, tmp_path):
    @dataclass
    class Config(SFTConfig):
        benchmarks: list[str] = field(default_factory=list)

        def __post_init__(self):
            super().__post_init__()
            self.max_steps = len(self.benchmarks)

    parser = TrlParser(Config)
    parser.add_argument("--added", type=int)
    flags = f"--output_dir {tmp_path} --benchmarks a b --gradient_checkpointing --max_seq_length 30 --added 1"
    config, added = parser.parse_args_and_config(flags.split())
    assert (config.max_length, config.unneeded(), vars(added)) == (30, ["gradient_checkpointing"], {"added": 1})
    assert "--benchmarks" in parser.format_help()
    row = {"text": "left over", "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    trainer = closing(onefit.SFTTrainer(tiny_model(), config, train_dataset=[row]))
    assert trainer.train().global_step == 2 and "left over" not in str(trainer.preview())


def test_json_is_parsed_without_torch_trl_and_peft(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"max_steps": 3, "use_peft": True, "lora_r": 2}))
    script = f"""
import sys
sys.modules.update(torch=None, trl=None, peft=None, accelerate=None)
import onefit
assert "transformers" not in sys.modules
config, model = onefit.HfArgumentParser([onefit.DPOConfig, onefit.ModelConfig]).parse_json_file("{tmp_path}/run.json")
assert (config.max_steps, onefit.get_peft_config(model).r) == (3, 2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_mixture_has_trls_rows_and_always_the_same_test_split(data_folder):
    parts = [
        {"path": data_folder(name, train=[{"text": f"{name}{n}", name: n} for n in range(size)]), "fraction": fraction}
        | {"columns": ["text"]}
        for name, size, fraction in (("a", 9, 3), ("b", 20, 2))
    ]
    ours, theirs = (each.get_dataset(each.DatasetMixtureConfig(list(parts))) for each in (onefit, trl))
    assert ours["train"].to_list() == theirs["train"].to_list() and len(ours["train"]) == 15
    first, second = (onefit.get_dataset(onefit.DatasetMixtureConfig(parts, test_split_size=0.2)) for _ in range(2))
    assert first["test"].to_list() == second["test"].to_list() and len(first["test"]) == 3
    for wrong, message in (({"path": "c"}, "fraction for all"), ({"path": "c", "colums": []}, "Did you mean columns")):
        with pytest.raises(OnefitError, match=message):
            onefit.get_dataset(onefit.DatasetMixtureConfig([*parts, wrong]))
