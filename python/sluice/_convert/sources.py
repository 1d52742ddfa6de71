"""The entries of data.train and data.eval, and the chat template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sluice._convert.keys import Key, Section
from sluice._data.messages import SPEAKERS, THOUGHT_KEYS

FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt)(\.gz|\.zst)?")
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
LOADERS = ("json", "csv", "parquet", "arrow", "text")  # of datasets, in place of a name

# The templates that Sluice has, by the names that the tools give them.
TEMPLATES = {
    "alpaca": "alpaca",
    "chatml": "chatml",
    "gemma": "gemma",
    "llama3": "llama3",
    "phi": "phi3",
    "phi_3": "phi3",
}

# The keys of a message, and its roles, that Sluice reads by itself.
SPELLINGS = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "thought": THOUGHT_KEYS,
    **{role: SPEAKERS[role] for role in ("user", "assistant", "tool", "call")},
    "system": SPEAKERS["system"] + SPEAKERS["developer"],
}


@dataclass
class Source:
    """Files, or a data set on the hub."""

    files: list[str] = field(default_factory=list)
    hub_name: str = ""
    config: str = ""
    split: str = ""
    format: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    weight: float | None = None

    def entry(self) -> Any:
        """As short as data.train allows."""
        path: str | list[str] = self.files[0] if len(self.files) == 1 else self.files
        if self.hub_name:
            path = f"hf:{self.hub_name}" + (f":{self.config}" if self.config else "")
            path += f"@{self.split}" if self.split not in ("", "train") else ""
        columns = {role: name for role, name in self.columns.items() if name != role}
        details = {"weight": self.weight, "format": self.format, "columns": columns}
        details = {name: value for name, value in details.items() if value not in (None, "", {})}
        return {"path": path, **details} if details or isinstance(path, list) else path

    def name_column(self, role: str, key: Key) -> None:
        """Takes the name of the column for a role from a key, if that has one."""
        if key.text():
            self.columns[role] = key.text()
            key.use({}, f"the source's column for {role}")

    def keep_first(self, amount: str) -> bool:
        """Slices the split to a count or a percentage. Only the hub's splits can be sliced."""
        if not self.hub_name or re.search(r"[\[+]", self.split):
            return False
        self.split = f"{self.split or 'train'}[:{amount}]"
        return True

    def keep_share(self, key: Key) -> None:
        """A share of the records, which the tools draw at random."""
        percent = round(key.number() * 100, 6)
        if not key.is_given or percent == 100:
            key.pass_over("all of the source is taken")
        elif 0 < percent < 100 and percent % 1 == 0 and self.keep_first(f"{percent:.0f}%"):
            key.differ(f"the first {percent:.0f}% are taken, and not a random draw")
        else:
            key.refuse("Sluice takes a whole percentage of a split on the hub. Cut the data first")


def locate(path: Key, config: Key, split: Key, files: Key | None = None) -> Source:
    """The source that load_dataset() would make of these arguments."""
    name = path.text()
    is_local = Path(name).exists() or FILE_NAME.fullmatch(name) or not HUB_NAME.fullmatch(name)
    source = Source(files=[name])
    path.use({}, "the source's path")
    if not name:
        path.refuse("the source has no path. Add this key")
    elif "://" in name:
        path.refuse("Sluice reads local files and the hub. Download it, and give its path")
    if files and files.is_on and (is_local or name in LOADERS):
        if isinstance(files.value, dict):
            files.refuse("expected the files of one split. List them")
        else:
            source.files = files.names()
            files.use({}, "the source's files")
    elif not is_local:
        if files and files.is_on:
            files.refuse("Sluice takes a hub data set by config and split. Download those files")
        config.use({}, "the source's config")
        split.use({}, "the source's split")
        return Source(hub_name=name, config=config.text(), split=split.text())
    config.pass_over("files have no configs")
    if "[" in split.text() or (split.text() not in ("", "train") and Path(name).is_dir()):
        split.refuse("Sluice reads local files whole. Give the path of just those records")
    else:
        split.pass_over("the files are read whole")
    return source


def use_sources(key: Key, name: str, sources: Sequence[Source]) -> None:
    """Sets data.train or data.eval, as `name` says. The keys within `key` keep their verdicts."""
    entries = [source.entry() for source in sources]
    if len(entries) == 1 and isinstance(entries[0], str):
        key.account.settings[name] = entries[0]
    elif entries:
        key.account.settings[name] = entries
    elif name == "data.train":
        key.refuse("the file names no data to train on. Add this key")


def require_spelling(key: Key, meaning: str) -> None:
    """For a key that says how the messages of a data set spell something."""
    known = SPELLINGS.get(meaning, ())
    if set(key.names()) <= set(known):
        key.pass_over("Sluice reads that spelling by itself")
    else:
        key.refuse(
            f"Sluice reads {', '.join(known) or 'no such thing'} there. Rename it in the data"
        )


def read_template(key: Key) -> None:
    """Jinja, or a template's name. Most names are a family's, whose models have it themselves."""
    name = key.text()
    family = re.match(r"[a-z]{0,4}", name.lower())
    model = key.account.settings.get("model.path", "").lower()
    if name in TEMPLATES or "{" in name:
        key.use({"data.chat_template": TEMPLATES.get(name, name)})
    elif family and family[0] and family[0] in re.sub(r"[-_]", "", model):
        key.differ(
            "the model's own template, which should be its family's. `sluice prepare --show 1` "
            "shows it",
            {"data.chat_template": "auto"},
        )
    else:
        key.refuse(
            "Sluice has no template of that name, and the model's name is of another family. "
            "Without it, the model's own is used; data.chat_template also takes a file of Jinja"
        )


def read_template_args(section: Section) -> None:
    """TRL's chat_template_kwargs, which axolotl has too."""
    if (arguments := section["chat_template_kwargs"]).is_on:
        arguments.use({"data.template_args": arguments.value})


def read_end_token(key: Key) -> None:
    """The tools add it to the tokenizer if need be, which a template from elsewhere may."""
    template = key.account.settings.get("data.chat_template", "")
    if key.is_on and (template == "chatml" or key.text() in template):
        add_tokens(key, [key.text()])
    else:
        key.differ("a chat's turns end as its template says, and text with the tokenizer's own")


def add_tokens(key: Key, tokens: Sequence[str]) -> None:
    """Several keys may add some."""
    if tokens:
        before = key.account.settings.pop("model.add_tokens", [])
        key.use({"model.add_tokens": list(dict.fromkeys([*before, *tokens]))})
