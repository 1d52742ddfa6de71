"""Tells KTO's verdict on an answer from a column `label` that means something else."""

from typing import NamedTuple

from sluice._data.errors import RecordError, UnusableRecordError, excerpt
from sluice._data.values import Values, as_flag, is_absent


class Doubt(NamedTuple):
    """A label that may speak against training an answer."""

    role: str
    value: object
    is_certain: bool

    def error(self, to_ignore: str) -> RecordError | UnusableRecordError:
        """Why the record is not trained. `to_ignore` is the setting that removes labels."""
        if self.is_certain:
            return UnusableRecordError(
                f"is labelled as a bad answer (if its label means something else, set {to_ignore})"
            )
        given = f"has the {self.role} {excerpt(self.value)}"
        if self.role == "kto_tag":
            return RecordError(f"{given}; expected 0, 1, true or false. To ignore it: {to_ignore}")
        return RecordError(
            f"{given}, which may be a class, or KTO's mark of a bad answer. To train every record, "
            f"set {to_ignore}. To drop the bad answers, name the column as KTO's, as in "
            "data.columns.kto_tag=label"
        )


def doubt(values: Values, answer: str) -> Doubt | None:
    """What the record's labels say against its answer, if anything."""
    tag, label = values.get("kto_tag"), values.get("label")
    if not is_absent(tag):
        return None if as_flag(tag) else Doubt("kto_tag", tag, is_certain=as_flag(tag) is False)
    if as_flag(label) is not False:
        return None
    is_the_answer = as_flag(answer) is False
    if str(label).strip().lower() == "false":
        return Doubt("label", label, is_certain=answer.strip().lower() != "false")
    return None if is_the_answer else Doubt("label", label, is_certain=False)


def verdict(values: Values) -> bool:
    """Whether the record's answer is good, for the loss that learns from both kinds."""
    role = "label" if is_absent(values.get("kto_tag")) else "kto_tag"
    is_good = as_flag(values.get(role))
    if is_good is not None:
        return is_good
    given = "no label" if is_absent(values.get(role)) else f"the {role} {excerpt(values[role])}"
    raise RecordError(
        f"has {given}; the kto loss needs true, false, 1 or 0 in the column label or kto_tag. For "
        "another column, set data.columns.kto_tag"
    )
