"""`sluice convert`. Only the last tests start the program."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from sluice._convert import convert
from sluice._data.errors import InputError

CHECKOUT = Path(__file__).resolve().parents[2]
TRAINER = Path(os.environ.get("SLUICE_BINARY", CHECKOUT / "build/bin/sluice")).absolute()

AXOLOTL = {
    "base_model": "org/llama",
    "datasets": [{"path": "org/chats", "type": "chat_template"}],
    "learning_rate": 2e-4,
}
FACTORY = {"model_name_or_path": "org/llama", "dataset": "faq", "template": "llama3"}
TRL = {"model_name_or_path": "org/llama", "dataset_name": "org/data"}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(content, name="theirs.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    return name


def settings(content, **options):
    """The printed config, by dotted keys."""
    config = yaml.safe_load(convert(written(content), **options).config())
    sections = {name: it for name, it in config.items() if isinstance(it, dict)}
    return config | {f"{name}.{key}": it[key] for name, it in sections.items() for key in it}


def refusal(content, **options):
    with pytest.raises(InputError) as raised:
        settings(content, **options)
    return str(raised.value)


def assert_has(found, expected):
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("content", "tool", "expected"),
    [
        (
            AXOLOTL,
            "",
            {"train.global_batch": 1, "train.epochs": 1, "schedule.type": "cosine"}
            | {"schedule.warmup_steps": 0.03, "data.sequence_length": 512, "data.overlong": "drop"},
        ),
        (
            FACTORY,
            "",
            {"train.global_batch": 8, "train.epochs": 3, "optimizer.lr": 5e-5, "lora.alpha": 16}
            | {"lora.targets": "all-linear", "train.precision": "fp32", "schedule.type": "linear"},
        ),
        (
            TRL | {"use_peft": True},
            "trl-sft",
            {"optimizer.lr": 2e-5, "data.train_on": "all", "data.pack": False, "lora.dropout": 0.05}
            | {"lora.targets": ["q_proj", "v_proj"], "data.overlong": "truncate"},
        ),
        (TRL, "trl-kto", {"objective.loss": "kto", "data.shuffle": False, "optimizer.lr": 1e-6}),
        (
            TRL | {"reward_funcs": ["accuracy_reward"]},
            "",
            {"objective.loss": "dapo", "objective.beta": 0, "objective.max_new_tokens": 512},
        ),
    ],
)
def test_each_tools_defaults_are_written_out(content, tool, expected):
    assert_has(settings(content, tool=tool), expected | {"train.seed": 42})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"micro_batch_size": 2, "gradient_accumulation_steps": 3}, {"train.global_batch": 24}),
        ({"micro_batch_size": 2, "batch_size": 6}, {"train.global_batch": 24}),
        ({"context_parallel_size": 2}, {"train.global_batch": 2, "train.sequence_parallel": 2}),
        ({"max_steps": 9000}, {"train.epochs": None, "schedule.warmup_steps": 100}),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"schedule.warmup_steps": None}),
        ({"cosine_min_lr_ratio": 0.1}, {"schedule.min_lr": 2e-5}),
        ({"adam_beta2": 0.95}, {"optimizer.betas": [0.9, 0.95]}),
        (
            {"val_set_size": 0.1, "num_epochs": 2, "evals_per_epoch": 4}
            | {"early_stopping_patience": 3, "load_best_model_at_end": True},
            {"train.eval_every": 0.125, "train.patience": 3, "export.which": "best"},
        ),
        ({"save_strategy": False}, {"checkpoint": {"every": None}}),
        (
            {"adapter": "qlora", "load_in_4bit": True, "peft_use_rslora": True}
            | {"lora_target_modules": r"model\.layers\.\d+\.self_attn\.(q|o)_proj"},
            {"model.quantize": "nf4", "lora.rslora": True, "lora.targets": ["q_proj", "o_proj"]},
        ),
        (
            {"adapter": "lora", "lora_model_dir": "sft", "lora_r": 4},
            {"lora": {"start_from": "sft"}},
        ),
        (
            {"chat_template": "chatml", "tokens": ["<a>"], "special_tokens": {"eos_token": "<b>"}},
            {"data.chat_template": "chatml", "model.add_tokens": ["<b>", "<a>"]},
        ),
        ({"mlflow_experiment_name": "x"}, {"track": {"to": ["mlflow"], "project": "x"}}),
        (
            {"rl": "orpo", "orpo_alpha": 0.2},
            {"objective": {"type": "dpo", "loss": "orpo", "beta": 0.2}},
        ),
    ],
)
def test_axolotls_keys(keys, expected):
    assert_has(settings(AXOLOTL | keys, ranks=4), expected)


def test_axolotls_sources_keep_their_splits_formats_and_columns():
    datasets = [
        {"path": "org/a", "name": "en", "split": "train[:5%]", "type": "completion", "field": "x"},
        {"path": "json", "data_files": ["a.jsonl", "b.jsonl"], "type": "alpaca"},
    ]
    found = settings(AXOLOTL | {"datasets": datasets})
    assert found["data.chat_template"] == "alpaca"
    assert found["data.train"] == [
        {"path": "hf:org/a:en@train[:5%]", "format": "text", "columns": {"text": "x"}},
        {"path": ["a.jsonl", "b.jsonl"], "format": "alpaca"},
    ]


def test_rewards_become_functions_with_weights():
    trl = {"reward_funcs": ["mine.score", "a.b.c"], "reward_weights": [1, 0.5]}
    trl |= {"max_completion_length": 64, "loss_type": "grpo"}
    trl |= {"importance_sampling_level": "sequence"}
    found = settings(AXOLOTL | {"rl": "grpo", "trl": trl, "datasets": [{"path": "org/sums"}]})
    rewards = [{"function": "mine.py:score"}, {"function": "a.b:c", "weight": 0.5}]
    expected = {"objective.reward": rewards, "objective.loss": "gspo"}
    assert_has(found, expected | {"data.sequence_length": 512 + 64})


def test_llamafactorys_names_come_from_its_catalog():
    catalog = {
        "faq": {"file_name": "faq.jsonl", "columns": {"prompt": "q", "response": "output"}},
        "chats": {"hf_hub_url": "org/chats", "subset": "en", "formatting": "sharegpt"},
    }
    written(json.dumps(catalog), "data/dataset_info.json")
    written("{}\n{}\n", "data/faq.jsonl")
    content = FACTORY | {"dataset": "faq, chats", "max_samples": 2}
    content |= {"mix_strategy": "interleave_over", "interleave_probs": "0.9,0.1"}
    faq = {"path": "data/faq.jsonl", "weight": 0.9, "format": "alpaca"}
    assert settings(content)["data.train"] == [
        faq | {"columns": {"instruction": "q"}},
        {"path": "hf:org/chats:en@train[:2]", "weight": 0.1, "format": "sharegpt"},
    ]
    assert "max_samples: no equal" in refusal(content | {"max_samples": 1})
    assert "other is not in data/dataset_info.json" in refusal(FACTORY | {"dataset": "other"})


def test_without_the_catalog_the_files_are_a_guess_that_is_reported():
    conversion = convert(written(FACTORY))
    assert "train: data/faq.json" in conversion.config()
    assert "not followed: there is no data/dataset_info.json" in conversion.table()


def test_trls_sources():
    named = TRL | {"dataset_config": "en", "eval_strategy": "epoch", "num_train_epochs": 4}
    expected = {"data.train": "hf:org/data:en", "data.eval": "hf:org/data:en@test"}
    assert_has(settings(named, tool="trl-dpo"), expected | {"train.eval_every": 0.25})
    mixture = {"datasets": [{"id": "org/a", "split": "s", "weight": 0.5}], "test_split_size": 0.1}
    found = settings({"model_name_or_path": "m", "dataset_mixture": mixture, "packing": True})
    assert_has(found, {"data.train": "hf:org/a@s[:50%]", "data.eval": 0.1, "data.pack": True})


def test_a_share_of_zero_is_not_lost():
    content = FACTORY | {"dataset": "a,b", "mix_strategy": "interleave_over"}
    sources = settings(content | {"interleave_probs": "1,0"})["data.train"]
    assert [it["weight"] for it in sources] == [1, 0]


def test_a_key_for_thoughts_that_sluice_reads_needs_no_renaming():
    datasets = [{"path": "org/a", "type": "chat_template", "field_thinking": "tool_plan"}]
    assert settings(AXOLOTL | {"datasets": datasets})["data.train"]


def test_trls_trainer_is_told_by_a_name_or_asked_for():
    assert "Give --from" in refusal(TRL)
    assert settings("# trl kto --config x\n" + yaml.safe_dump(TRL))["objective.loss"] == "kto"
    assert settings(TRL | {"beta": 0.2, "output_dir": "sft-then-orpo"})["objective.loss"] == "orpo"


def test_a_deepspeed_file_is_kept_only_for_its_scheduler():
    content = AXOLOTL | {"deepspeed": written('{"zero_optimization": {"stage": 2}}', "ds.json")}
    assert_has(settings(content), {"deepspeed": None, "schedule.type": "cosine"})
    written('{"scheduler": {"type": "WarmupLR"}}', "ds.json")
    assert_has(settings(content), {"deepspeed": "ds.json", "schedule.type": None})


def test_every_key_has_a_row_and_no_secret_is_shown():
    extra = {"optimizer": "paged_adamw_8bit", "wandb_name": None, "comet_api_key": "hush"}
    table = convert(written(AXOLOTL | extra | {"fsdp_config": {"a": {"b": 1}}})).table()
    rows = {line.split()[0]: line for line in table.splitlines()[1:]}
    assert "used: the source's path" in rows["datasets.0.path"]
    assert "not needed" in rows["fsdp_config.a.b"]
    assert "not followed" in rows["optimizer"]
    assert "unset" in rows["wandb_name"]
    assert "(absent)" in rows["seed"]
    assert "hush" not in table


def test_all_faults_are_listed_at_once_with_the_flag_that_leaves_them_out():
    datasets = [{"path": "org/a", "type": "mine.load", "shards": 4}]
    content = AXOLOTL | {"datasets": datasets, "neftune_noise_alpha": 5, "peft_use_dora": False}
    content |= {"num_epoch": 2, "mine": {"a": 1, "b": 2}, "lr_scheduler": "rex"}
    message = refusal(content)
    assert "Did you mean num_epochs?" in message
    faults = message.rpartition("--ignore ")[2].split(",")
    expected = "datasets.0.type datasets.0.shards neftune_noise_alpha num_epoch mine lr_scheduler"
    assert set(faults) == set(expected.split())
    found = settings(content, ignored=faults)
    assert_has(found, {"data.train": "hf:org/a", "schedule.type": "cosine"})
    assert "not a key" in refusal(AXOLOTL, ignored=["nothing"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (AXOLOTL | {"rl": "simpo"}, "cpo_alpha: no equal"),  # by its default
        (AXOLOTL | {"val_set_size": 100}, "not a count"),
        (AXOLOTL | {"chat_template": "qwen3"}, "another family"),
        (AXOLOTL | {"adapter": "lora", "lora_target_modules": r".*\.3\..*"}, "in every layer"),
        (
            AXOLOTL | {"test_datasets": [{"path": "a.json", "type": "alpaca"}]},
            "a run has one data.chat_template",
        ),
        (AXOLOTL | {"micro_batch_size": 0}, "expected a whole number"),
        (AXOLOTL | {"learning_rate": "fast"}, "expected a number"),
        (TRL | {"reward_funcs": ["format"]}, "MODULE.FUNCTION"),
        (FACTORY | {"stage": "ppo"}, "stage: no equal"),
        ("base_model: m\n\tx: 1", "line 2"),
        ("base_model: &a [*a]", "its own anchor"),
        ("model: {path: m}", "needs no converting"),
    ],
)
def test_refusals(content, words):
    assert words in refusal(content)


def test_the_users_text_stays_text():
    content = AXOLOTL | {"output_dir": "1e3", "tokens": ["oFF", "a: #b"], "x\x1b[2J\n": None}
    conversion = convert(written(content, "a\nlora: {}.yaml"))
    assert "\x1b" not in conversion.table()
    assert 'output: "1e3"' in conversion.config()
    assert "add_tokens: [\"oFF\", 'a: #b']" in conversion.config()
    assert "lora" not in yaml.safe_load(conversion.config())


def run(*arguments):
    command = [TRAINER, "convert", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_command_writes_a_config_once():
    template = "{% for m in messages %}\n\t{{ m.content }} # é\n{% endfor %}\n"
    content = AXOLOTL | {"chat_template_jinja": template, "adapter": "lora", "odd": 1}
    arguments = [written(content), "--ranks", "2", "--ignore", "odd", "--output", "run.yaml"]
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert "ignored: left out by --ignore" in done.stderr
    config = yaml.safe_load(Path("run.yaml").read_text())
    assert (config["data"]["chat_template"], config["train"]["global_batch"]) == (template, 2)
    again = run(*arguments)
    assert again.returncode == 2
    assert "exists already" in again.stderr


def test_the_command_prints_nothing_that_a_run_would_refuse():
    done = run(written(AXOLOTL | {"adapter": "lora", "lora_dropout": 2}))
    assert (done.returncode, done.stdout) == (2, "")
    assert "lora.dropout is 2 in the converted config" in done.stderr
