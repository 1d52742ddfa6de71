"""Opens a split of a hub data set, or of a save_to_disk folder, with the datasets library.

The library runs no code of a data set: it refuses loading scripts and pickles.
"""

import importlib.util
from collections.abc import Mapping
from typing import Any

import datasets
import pyarrow

from sluice._data.errors import InputError, summary

# In the order in which they are taken. src/data/sources/files.cc knows the same words.
DEFAULT_SPLITS = {
    "data.train": ("train", "training"),
    "data.eval": ("validation", "valid", "val", "dev", "eval", "evaluation", "test", "testing"),
}


def open_split(place: str, config: str, split: str, key: str, *, is_saved: bool) -> pyarrow.Table:
    """Its rows, mapped from the library's files. A refusal completes 'KEY names ENTRY, but ...'."""
    if place.isidentifier() and importlib.util.find_spec(f"datasets.packaged_modules.{place}"):
        # load_dataset("json") would read whatever lies in the working folder.
        raise InputError(f"{place} is a file format, not a data set. Give the files' own paths")
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    # Each of these asks another host than the hub, for nothing that is needed.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        if is_saved:
            found = datasets.load_from_disk(place)
        else:
            found = datasets.load_dataset(place, config or None)
    except Exception as problem:  # it lets every library's errors through
        raise InputError(_explain(problem)) from problem

    if isinstance(found, datasets.Dataset):
        # One that stands alone is what the user means, whichever split it once was.
        if not split:
            return _table_of(found)
        found = dict.fromkeys(("train", str(found.split or "train")), found)
    tables = {str(name): _table_of(each) for name, each in found.items()}
    return _select(tables, split or _default_split(tables, key))


def _table_of(dataset: Any) -> pyarrow.Table:
    return dataset.data.table.replace_schema_metadata(dataset.features.arrow_schema.metadata)


def _default_split(tables: Mapping[str, pyarrow.Table], key: str) -> str:
    for name in DEFAULT_SPLITS[key]:
        if name in tables:
            return name
    wanted = "train" if key == "data.train" else "validation or test"
    share = "" if key == "data.train" else ", or hold out a share, as with data.eval=0.02"
    raise InputError(
        f"it has no {wanted} split, only {', '.join(tables)}. Name one after an @{share}"
    )


def _select(tables: Mapping[str, pyarrow.Table], split: str) -> pyarrow.Table:
    try:
        instruction = datasets.ReadInstruction.from_spec(split)
        parts = instruction.to_absolute({name: len(table) for name, table in tables.items()})
    except ValueError as problem:
        raise InputError(
            f"its split is none that datasets can select ({summary(problem)}). Expected one of "
            f"{', '.join(tables)}, or a part such as {next(iter(tables))}[:20%]"
        ) from problem
    return pyarrow.concat_tables(tables[it.splitname][it.from_ : it.to] for it in parts)


def _explain(problem: Exception) -> str:
    said = summary(problem)
    if isinstance(problem, datasets.exceptions.DatasetNotFoundError):
        if "gated" in said:
            return "it is gated. Accept its terms on the hub, and set HF_TOKEN for that account"
        return "the hub has no such data set. If it is private, set HF_TOKEN"
    if said.startswith("Dataset scripts"):
        return "it needs a loading script, and Sluice runs none. Use a copy in Parquet or JSON"
    if said.startswith("Config name is missing"):
        choices = str(problem).splitlines()[1].partition(": ")[2]
        return f"it has several configs: {choices}. Name one, as in hf:NAME:CONFIG"
    if isinstance(problem, ConnectionError) and datasets.config.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    cause = f" ({summary(problem.__cause__)})" if problem.__cause__ else ""
    return f"datasets cannot read it: {said}{cause}"
