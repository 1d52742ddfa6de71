"""axolotl's data sets, whose types say what their records hold and how those are framed."""

from typing import NamedTuple

from sluice._convert import monitoring, rules, sources
from sluice._convert.account import Verdict
from sluice._convert.keys import Key, Rule, Section
from sluice._convert.sources import Source

CHOSEN = "chosen"  # the template that the file's chat_template names


class Type(NamedTuple):
    """A data set's type in Sluice's terms."""

    format: str
    template: str = ""
    columns: tuple[tuple[str, str], ...] = ()


LM_TYPES = {
    "chat_template": Type("messages", CHOSEN),
    "sharegpt": Type("sharegpt", CHOSEN),
    "alpaca": Type("alpaca", "alpaca"),
    "gpteacher": Type("alpaca", "alpaca"),
    "completion": Type("text"),
    "pretrain": Type("text"),
    "": Type("tokens"),
}
# The column of the prompt, for the types such as chatml.intel.
PROMPTS = {"intel": "question", "icr": "input", "prompt_pairs": "prompt", "ultra": "prompt"}
FRAMINGS = ("chatml", "llama3")
PAIR_TYPES = {
    "chat_template": Type("preference", CHOSEN, (("conversations", "messages"),)),
    "chat_template.default": Type("preference", CHOSEN, (("conversations", "messages"),)),
    "chat_template.argilla": Type("preference", CHOSEN),
    "chat_template.argilla_chat": Type("preference", CHOSEN),
    "": Type("preference", CHOSEN),
    **{
        f"{framing}.{name}": Type("preference", framing)
        for framing in FRAMINGS
        for name in ("default", "argilla_chat")
    },
    **{
        f"{framing}.{name}": Type("preference", framing, (("prompt", column),))
        for framing in FRAMINGS
        for name, column in PROMPTS.items()
    },
}
KTO_TYPES = {
    "": Type("completion", CHOSEN),
    **{
        f"{it}.argilla_chat": Type("messages", it, (("messages", "completion"),)) for it in FRAMINGS
    },
    **{
        f"{framing}.{name}": Type("completion", framing, (("prompt", column),))
        for framing in FRAMINGS
        for name, column in (PROMPTS | {"argilla": "instruction"}).items()
    },
}
GRPO_TYPES = {"": Type("", CHOSEN)}

# The role of the column that each key names.
ROLES = ("system", "tools", "instruction", "input", "output", "prompt", "completion")
COLUMNS = {"field": "text", "text_column": "text", "field_label": "kto_tag"} | {
    f"field_{role}": role for role in (*ROLES, "chosen", "rejected")
}
OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}

RULES = (
    Rule(Verdict.NOT_NEEDED, "ds_type", "Sluice tells a file's kind by itself"),
    Rule(Verdict.NOT_NEEDED, "template_thinking_key", "Sluice finds how the template reads it"),
    Rule(Verdict.NOT_NEEDED, "split_thinking", "Sluice finds a thought in <think> by itself"),
    Rule(
        Verdict.NO_EQUAL,
        "roles_to_train",
        "Sluice trains the assistant's turns, or with train_on_inputs all",
        (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    ),
    Rule(
        Verdict.NO_EQUAL,
        "train_on_eos train_on_eot",
        "Sluice trains the end of each turn that it trains, and of no other",
        ("turn",),
    ),
    Rule(
        Verdict.NO_EQUAL,
        "message_field_training message_field_training_detail",
        "Sluice reads train, training, weight and train_detail. Rename it in the data",
        ("train", "training", "weight", "train_detail"),
    ),
    Rule(
        Verdict.NO_EQUAL,
        "shards shards_idx skip",
        "Sluice takes part of a data set by its split. Write one such as train[:10%]",
    ),
    Rule(
        Verdict.NO_EQUAL,
        "format *_format system_prompt input_transform",
        "Sluice frames records by a chat template. Write that as Jinja in data.chat_template",
    ),
    *rules.RULES,
)


def read_data(file: Section) -> None:
    """Read after the objective."""
    train = file.first("datasets", "pretraining_dataset")
    is_streamed = train.path == "pretraining_dataset"
    for key, name in ((train, "data.train"), (file["test_datasets"], "data.eval")):
        if is_streamed and isinstance(key.value, str):
            found = [sources.locate(key, file["name"], file["split"])]
        else:
            default_type = "pretrain" if is_streamed and key is train else ""
            found = [_read_source(file, it, default_type) for it in key.sections()]
        sources.use_sources(key, name, found)
    monitoring.read_held_out(file["val_set_size"])
    file.pass_over("chat_template chat_template_jinja", "no data set's type takes it")
    sources.read_template_args(file)
    _read_rows(file, is_streamed)


def _read_rows(file: Section, is_streamed: bool) -> None:
    settings = file.account.settings
    length, overlong = file["sequence_len"], file["excess_length_strategy"]
    answer = settings.get("objective.max_new_tokens", 0)
    note = "with room for a completion" if answer else ""
    length.use({"data.sequence_length": length.count() + answer}, note)
    if overlong.word() in OVERLONG:
        overlong.use({"data.overlong": OVERLONG[overlong.word()]})
    else:
        overlong.refuse(f"expected one of {', '.join(OVERLONG)}")
    if "objective.type" in settings:
        file.pass_over("sample_packing train_on_inputs", "this objective takes whole answers")
    else:
        packing = file["sample_packing"]
        packing.use({"data.pack": packing.flag() or (is_streamed and not packing.is_given)})
        if file["train_on_inputs"].flag():
            file["train_on_inputs"].use({"data.train_on": "all"})
        else:
            file["train_on_inputs"].use({}, "data.train_on stays assistant")
    file.pass_over("shuffle_*_datasets", "the rows are shuffled in every epoch")


def _read_source(file: Section, entry: Section, default_type: str) -> Source:
    source = sources.locate(entry["path"], entry["name"], entry["split"], entry["data_files"])
    if default_type == "pretrain" and source.hub_name:
        entry["path"].differ("it is fetched whole, not streamed. A split can take a part of it")
    kind = _type_of(entry["type"], source, default_type)
    source.format, source.columns = kind.format, dict(kind.columns) | source.columns
    for name, role in COLUMNS.items():
        source.name_column(role, entry[name])
    if "messages" in source.columns.values() or kind.format == "messages":
        role = "conversations" if kind.format == "preference" else "messages"
        source.name_column(role, entry["field_messages"])
    entry.pass_over("field_messages", "this type does not read it")
    _read_template(file, entry, kind.template)
    _read_spellings(entry)
    source.keep_share(entry["weight"])
    if entry["drop_system_message"].flag():
        entry["drop_system_message"].use({"data.leave_out": ["system"]}, "for every source")
    entry.pass_over("drop_system_message", "it is off")
    entry.apply(RULES)
    return source


def _type_of(key: Key, source: Source, default: str) -> Type:
    settings = key.account.settings
    types = {"dpo": PAIR_TYPES, "grpo": GRPO_TYPES}.get(
        settings.get("objective.type", ""), LM_TYPES
    )
    if settings.get("objective.loss") == "kto":
        types = KTO_TYPES
    if isinstance(key.value, dict):  # the user's own columns, and how to frame them
        own = key.section()
        for name, role in COLUMNS.items():
            source.name_column(role, own[name])
        own.apply(RULES)
        return Type("alpaca", CHOSEN) if types is LM_TYPES else types[""]
    name = key.text() or default
    if name in types and not key.account.ignores(key.path):
        key.use({}, f"the source's format is {types[name].format}")
        return types[name]
    key.refuse(
        "Sluice has no such framing, and runs no code on records. Without it, the columns tell "
        "the format, and the chat template frames the records"
    )
    return Type("", CHOSEN)


def _read_template(file: Section, entry: Section, template: str) -> None:
    if template != CHOSEN:
        if template:
            entry["type"].use({"data.chat_template": template})
        entry.pass_over("chat_template chat_template_jinja", "this type does not take it")
        return
    owner = entry if entry["chat_template"].is_on or entry["chat_template_jinja"].is_on else file
    key = owner.first("chat_template_jinja", "chat_template")
    if key.path.endswith("jinja") and key.is_on:
        key.copy_text("data.chat_template")
    elif key.is_on and not key.word().startswith("tokenizer_default"):
        sources.read_template(key)
    elif key.is_on and key.word() != "tokenizer_default":
        key.differ("a model with no template of its own gets plain", {"data.chat_template": "auto"})
    else:
        (key if key.is_on else entry["type"]).use({"data.chat_template": "auto"})


def _read_spellings(entry: Section) -> None:
    for meaning in ("role", "content"):
        sources.require_spelling(entry[f"message_field_{meaning}"], meaning)
    sources.require_spelling(entry["field_thinking"], "thought")
    for name in ("message_property_mappings", "roles"):
        section = entry[name].section()
        for meaning in section.content:
            sources.require_spelling(section[meaning], meaning)
