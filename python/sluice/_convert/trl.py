"""The files of TRL 1.20's commands, and the alignment handbook's recipes, which build on them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sluice._convert import adapters, monitoring, objectives, rules, sources, training
from sluice._convert.account import Account, Verdict
from sluice._convert.files import shown
from sluice._convert.keys import Rule, Section
from sluice._convert.trl_data import read_sources
from sluice._data.errors import InputError

DEFAULTS = training.DEFAULTS | {
    "learning_rate": 1e-6,
    "bf16": "auto",
    "max_length": 1024,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "eval_strategy": "no",
    "logging_steps": 10,
    "dataset_test_split": "test",
    **objectives.MIXUP_DEFAULTS,
}
TRAINER_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 2e-5},
    "dpo": {"loss_type": "sigmoid"},
    "kto": {"loss_type": "kto", "train_sampling_strategy": "sequential"},
    "orpo": {"loss_type": "orpo"},
    "cpo": {"loss_type": "sigmoid", "cpo_alpha": 1},
    "grpo": objectives.GRPO_DEFAULTS,
}
# The keys that only one trainer has.
TELLING_KEYS = {
    "grpo": "reward_funcs num_generations use_vllm num_iterations epsilon scale_rewards",
    "kto": "desirable_weight undesirable_weight",
    "cpo": "cpo_alpha simpo_gamma",
    "sft": "packing dataset_text_field assistant_only_loss completion_only_loss max_seq_length "
    "chat_template_path eos_token dataset_kwargs",
}

RULES = (
    Rule(Verdict.NOT_NEEDED, "dtype torch_dtype", "train.precision decides"),
    Rule(Verdict.NOT_NEEDED, "shuffle_dataset", "the rows are shuffled in every epoch"),
    Rule(
        Verdict.NOT_NEEDED, "ignore_bias_buffers cast_lm_head_to_fp32", "Sluice has no use for it"
    ),
    Rule(Verdict.NOT_FOLLOWED, "env", "set these variables where you start the run"),
    Rule(
        Verdict.NOT_FOLLOWED,
        "max_prompt_length max_completion_length",
        "a record is cut only where it outgrows data.sequence_length",
    ),
    Rule(Verdict.NO_EQUAL, "truncation_mode", "Sluice keeps a record's start", ("keep_start",)),
    Rule(Verdict.NO_EQUAL, "lora_task_type", "Sluice trains causal models", ("CAUSAL_LM",)),
    Rule(Verdict.NO_EQUAL, "loss_type", "Sluice's is the cross-entropy", ("nll", "chunked_nll")),
    Rule(Verdict.NO_EQUAL, "dataset_kwargs", "Sluice prepares the records by their columns"),
    Rule(Verdict.NO_EQUAL, "system_prompt", "put it in the records, or in the chat template"),
)


def trainer_of(path: Path, content: Mapping[str, Any]) -> str:
    """TRL learns it from the command. Here the keys must tell, or else a name."""
    for trainer, names in TELLING_KEYS.items():
        if any(name in content for name in names.split()):
            return trainer
    by_loss = {"simpo": "cpo", "kto": "kto", "ipo": "dpo", "sigmoid": "dpo", "nll": "sft"}
    if trainer := by_loss.get(str(content.get("loss_type")).strip("[']"), ""):
        return trainer
    # SFT has no beta, and a run for preferences is often named after the SFT model before it.
    trainers = set(TRAINER_DEFAULTS) - ({"sft"} if "beta" in content else set())
    text = path.read_text(errors="replace") if path.is_file() else ""
    commands = " ".join(re.findall(r"\btrl (\w+)", text))  # as in a comment on how to run it
    for name in (path.stem, content.get("output_dir"), commands, path.parent.name):
        if len(named := trainers.intersection(re.findall("[a-z]+", str(name).lower()))) == 1:
            return named.pop()
    choices = ", ".join(f"trl-{trainer}" for trainer in TRAINER_DEFAULTS)
    raise InputError(
        f"{shown(path)} does not tell which of TRL's trainers it is for. Give --from: {choices}"
    )


def translate(account: Account, content: Mapping[str, Any], ranks: int, trainer: str) -> None:
    """Fills the account."""
    file = Section(account, content, defaults=DEFAULTS | TRAINER_DEFAULTS[trainer])
    _read_model(file)
    training.read_training(file, ranks)
    read_sources(file, trainer)
    _read_template(file)
    if trainer == "sft":
        _read_sft(file)
    elif trainer == "grpo":
        _read_grpo(file)
    else:
        _read_preferences(file, trainer)
    if file["use_peft"].flag():
        adapters.read_lora(file, file["use_peft"])
    else:
        adapters.read_no_lora(file, file["use_peft"])
    adapters.read_bitsandbytes(file)
    monitoring.read_evaluations(file)
    monitoring.read_checkpoints(file)
    monitoring.read_trackers(file)
    file.apply((*RULES, *objectives.RULES, *rules.RULES))


def _read_model(file: Section) -> None:
    training.read_model(file)
    file["tokenizer_name_or_path"].copy_text("model.tokenizer")
    file["router_aux_loss_coef"].copy_number("objective.router_loss")
    file["model_init_kwargs"].section().apply((*RULES, *rules.RULES))
    reason = "under this objective the model's dropout is off, unless model.dropout is set"
    file.apply([Rule(Verdict.NOT_FOLLOWED, "disable_dropout", reason, (True,))])


def _read_template(file: Section) -> None:
    template = file.first("chat_template_path", "chat_template")
    if "{" in template.text() or template.text().endswith((".jinja", ".j2")):
        template.copy_text("data.chat_template")
    elif template.is_on:
        template.refuse("Sluice takes no other model's template by name. Give its file of Jinja")
    sources.read_template_args(file)
    sources.read_end_token(file["eos_token"])
    sources.add_tokens(file["additional_special_tokens"], file["additional_special_tokens"].names())


def _read_length(file: Section, overlong: str = "truncate") -> None:
    length = file.first("max_length", "max_seq_length")
    if length.is_given or length.path not in file.content:  # null asks for no limit
        length.use({"data.sequence_length": length.count(), "data.overlong": overlong})


def _read_sft(file: Section) -> None:
    packing, strategy = file["packing"], file["packing_strategy"]
    packing.use({"data.pack": packing.flag()})
    if packing.flag() and strategy.word() not in ("", "bfd", "ffd"):
        _read_length(file, "auto")
        strategy.differ("text is split between rows, but a chat must fit into one")
    else:
        _read_length(file)
        strategy.pass_over("rows are filled in the records' order")

    assistant, completion = file["assistant_only_loss"], file["completion_only_loss"]
    if assistant.flag() or completion.flag():
        (assistant if assistant.flag() else completion).use({"data.train_on": "assistant"})
    elif completion.is_given:
        completion.use({"data.train_on": "all"})
    else:
        note = "as TRL trains chats. If the records are prompts and completions, set assistant"
        assistant.differ(note, {"data.train_on": "all"})
    file.pass_over("assistant_only_loss completion_only_loss", "the other key decides")


def _read_preferences(file: Section, trainer: str) -> None:
    key = file["loss_type"]
    loss = "+".join(key.names())
    if trainer == "cpo" and loss != "simpo":
        key.refuse("of CPO's losses, Sluice has simpo")
    objectives.read_preferences(file, key, loss, file["beta"])
    _read_length(file)


def _read_grpo(file: Section) -> None:
    objectives.read_grpo(file)
    if (prompt := file["max_prompt_length"]).is_on:
        length = prompt.count() + file["max_completion_length"].count()
        settings = {"data.sequence_length": length, "data.overlong": "truncate"}
        prompt.use(settings, "with room for a completion")
