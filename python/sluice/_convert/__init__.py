"""`sluice convert`: a file of axolotl, LLaMA-Factory or TRL as a config. See docs/converting.md."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sluice._convert import axolotl, llamafactory, trl
from sluice._convert.account import Account
from sluice._convert.files import as_yaml, read_settings, shown
from sluice._data.errors import InputError

# The first tool that has one of its keys in a file is taken to be the file's.
TELLING_KEYS = {
    "axolotl": "base_model micro_batch_size sequence_len",
    "llamafactory": "stage finetuning_type template cutoff_len dataset lora_rank lora_target",
    "trl": "model_name_or_path dataset_name dataset_mixture dataset_mixer",
}


@dataclass(frozen=True)
class Conversion:
    """A file that has been read, whether or not all of it has an equal."""

    account: Account
    tool: str  # as people write it
    ranks: int

    def table(self) -> str:
        """The verdict on every key."""
        return self.account.table(self.tool)

    def config(self) -> str:
        """As YAML. An InputError lists the keys that stand in the way."""
        self.account.require_complete()
        heading = f"Converted from {self.account.file} ({self.tool}), for {self.ranks} rank(s)."
        return as_yaml(self.account.settings, heading)


def convert(file: str, tool: str = "", ranks: int = 1, ignored: Sequence[str] = ()) -> Conversion:
    """`tool` is a value of --from, or empty."""
    content = read_settings(Path(file))
    account = Account(file, content, ignored)
    try:
        name = _translate(account, content, tool or _tool_of(file, content), ranks)
    except OSError as problem:
        raise InputError(
            f"cannot read {shown(problem.filename)}, which {shown(file)} names: {problem.strerror}"
        ) from problem
    return Conversion(account, name, ranks)


def _translate(account: Account, content: Mapping[str, Any], tool: str, ranks: int) -> str:
    """Returns the tool's name for the headings."""
    if tool == "axolotl":
        axolotl.translate(account, content, ranks)
        return "axolotl"
    if tool == "llamafactory":
        llamafactory.translate(account, content, ranks)
        return "LLaMA-Factory"
    trainer = tool.partition("-")[2] or trl.trainer_of(Path(account.file), content)
    trl.translate(account, content, ranks, trainer)
    return f"TRL's {trainer.upper()}"


def _tool_of(file: str, content: Mapping[str, Any]) -> str:
    for tool, names in TELLING_KEYS.items():
        if any(name in content for name in names.split()):
            return tool
    if "zero_optimization" in content:
        raise InputError(
            f"{shown(file)} is DeepSpeed's. A config takes it as it is: deepspeed=FILE"
        )
    raise InputError(
        f"{shown(file)} has neither base_model nor model_name_or_path, so it is not clear whose it "
        f"is. Give --from one of {', '.join(TELLING_KEYS)}. A Sluice config needs no converting"
    )
