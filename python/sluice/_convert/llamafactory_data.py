"""LLaMA-Factory's data sets, which it knows by their names in a dataset_info.json."""

import json
from pathlib import Path
from typing import Any

from sluice._convert import sources
from sluice._convert.files import read_settings, shown
from sluice._convert.keys import Key, Section
from sluice._convert.sources import Source

CATALOG = "dataset_info.json"
# Sluice's role for each of its own.
ROLES = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
SAME_ROLES = ("history", "system", "tools", "images", "chosen", "rejected", "kto_tag")
TAGS = {"observation_tag": "tool", "function_tag": "call"}


class UnreadableError(Exception):
    """Sluice has no equal for an entry of the catalog. The message completes "NAME ..."."""


def read_sources(file: Section) -> None:
    """Sets data.train and data.eval."""
    folder = _find_folder(file["dataset_dir"])
    catalog = read_settings(folder / CATALOG) if (folder / CATALOG).is_file() else None
    for key, name in ((file["dataset"], "data.train"), (file["eval_dataset"], "data.eval")):
        found = []
        for dataset in key.names():
            try:
                found.append(_source_of(dataset, folder, catalog, file["stage"].word() == "pt"))
            except UnreadableError as problem:
                key.refuse(f"{dataset} {problem}")
        _limit(file["max_samples"], found)
        if name == "data.train":
            _weigh(file["mix_strategy"], file["interleave_probs"], found)
        sources.use_sources(key, name, found)
        if found and catalog is None:
            key.differ(
                f"there is no {folder / CATALOG}, so {name} guesses a file for each name. Check "
                "those, or convert in LLaMA-Factory's folder"
            )
        elif found:
            key.use({}, f"{name}, by {folder / CATALOG}")
    file.pass_over("max_samples", "there is no data")


def _find_folder(key: Key) -> Path:
    """It starts at the working folder, which is most often one of those above the file."""
    key.use({}, f"the folder of {CATALOG}")
    above = Path(key.account.file).absolute().parents
    folders = [Path(key.text()), *(parent / key.text() for parent in above)]
    return next((it for it in folders if (it / CATALOG).is_file()), folders[0])


def _source_of(name: str, folder: Path, catalog: dict[str, Any] | None, is_text: bool) -> Source:
    if catalog is None:
        files = [folder / f"{name}{suffix}" for suffix in (".json", ".jsonl", ".txt")]
        return Source(files=[str(next(filter(Path.exists, files), files[0]))])
    entry = catalog.get(name)
    if not isinstance(entry, dict):
        raise UnreadableError(f"is not in {folder / CATALOG}. Add it, or correct dataset_dir")
    columns, tags = entry.get("columns") or {}, entry.get("tags") or {}
    if not isinstance(columns, dict) or not isinstance(tags, dict):
        raise UnreadableError(f"has columns or tags that are not objects. Correct {CATALOG}")
    if "hf_hub_url" in entry and "folder" not in entry:
        config, split = str(entry.get("subset") or ""), str(entry.get("split") or "")
        source = Source(hub_name=str(entry["hf_hub_url"]), config=config, split=split)
    elif "file_name" in entry:
        source = Source(files=[str(folder / str(entry["file_name"]))])
    else:
        raise UnreadableError("is neither a file nor a whole data set on the hub. Download it")
    if entry.get("num_samples"):
        raise UnreadableError("has num_samples, and Sluice draws no sample. Cut the data first")
    for tag, spelled in tags.items():
        if spelled not in sources.SPELLINGS.get(TAGS.get(tag, tag.removesuffix("_tag")), ()):
            raise UnreadableError(f"has the {tag} {shown(spelled)}, which Sluice does not read")
    _name_columns(source, entry, {role: it for role, it in columns.items() if it}, is_text)
    return source


def _name_columns(
    source: Source, entry: dict[str, Any], columns: dict[str, str], is_text: bool
) -> None:
    if is_text:
        source.format, source.columns = "text", {"text": columns.get("prompt", "instruction")}
        return
    for role, column in columns.items():
        if role not in (*ROLES, *SAME_ROLES):
            raise UnreadableError(f"has a column of {role}, which Sluice does not train on")
        source.columns[ROLES.get(role, role)] = column
    is_chat = entry.get("formatting") in ("sharegpt", "openai")
    source.format = "preference" if entry.get("ranking") else "sharegpt" if is_chat else "alpaca"


def _limit(key: Key, found: list[Source]) -> None:
    """The first records of each source. Examples have a limit that their files are under."""
    if not key.is_given:
        return
    for source in found:
        if source.keep_first(str(key.count())):
            key.use({}, "a slice of each split")
            continue
        path = Path(source.files[0] if source.files else source.hub_name)
        if source.files and not path.exists():
            key.differ("files are read whole, and these are not here to be counted")
        elif (count := _count_records(path)) is None or count > key.count():
            key.refuse(f"Sluice reads all of {path}, which may hold more records. Cut it first")
        elif key.path not in key.account.rulings:
            key.pass_over("no file holds more records")


def _count_records(path: Path) -> int | None:
    """No fewer than it holds, or None if its kind does not tell."""
    if not path.is_file() or path.suffix not in (".json", ".jsonl", ".csv", ".txt"):
        return None
    with path.open("rb") as file:
        if path.suffix == ".json" and file.read(100).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"[":
            try:
                return len(json.loads(path.read_bytes()))
            except ValueError:
                return None
        file.seek(0)
        return sum(1 for line in file if line.strip())


def _weigh(strategy: Key, shares: Key, found: list[Source]) -> None:
    if strategy.word() in ("", "concat"):
        strategy.use({}, "the sources are joined and shuffled")
        shares.pass_over("the sources are not interleaved")
        return
    weights = shares.numbers() or [1] * len(found)
    strategy.differ("the sources keep their shares, but an epoch does not end with one of them")
    if len(weights) != len(found):
        shares.refuse(f"expected a share for each of the {len(found)} data set(s)")
        return
    shares.use({}, "the sources' weights")
    for source, weight in zip(found, weights, strict=True):
        source.weight = weight
