"""The four ways in which the files of TRL and of the alignment handbook name their data."""

from pathlib import Path

from sluice._convert import monitoring, sources
from sluice._convert.account import Verdict
from sluice._convert.keys import Key, Rule, Section
from sluice._convert.sources import Source

RULES = (
    Rule(Verdict.NOT_NEEDED, "columns", "Sluice passes over the columns that play no role"),
    Rule(Verdict.NO_EQUAL, "data_dir", "Sluice takes a data set by its config and split"),
)


def read_sources(file: Section, trainer: str) -> None:
    """Sets data.train, and data.eval if the run evaluates."""
    evaluates = file.first("eval_strategy", "evaluation_strategy").word() != "no"
    key = file.first("dataset_name", "datasets", "dataset_mixture", "dataset_mixer")
    share = file["test_split_size"]
    held_out: list[Source] = []
    if key.path == "datasets":
        train = [_listed(entry) for entry in key.sections()]
    elif key.path == "dataset_mixture":
        mixture = key.section()
        train = [_mixed(entry) for entry in mixture["datasets"].sections()]
        share = mixture["test_split_size"]
        mixture.pass_over("seed", "train.seed decides the order")
    elif key.path == "dataset_mixer":
        train, held_out = _by_splits(key, file["dataset_splits"])
    else:
        train, held_out = _named(file, key, evaluates)

    text = file["dataset_text_field"]
    if trainer == "sft" and text.word() not in ("", "text", "messages"):
        for source in (*train, *held_out):
            source.name_column("text", text)
    if (prompt := file["dataset_prompt_column"]).is_on:
        for source in (*train, *held_out):
            source.name_column("prompt", prompt)
    file.pass_over("dataset_text_field", "Sluice finds a column of that name by itself")

    sources.use_sources(key, "data.train", train)
    sources.use_sources(key, "data.eval", held_out if evaluates else [])
    if key.path == "dataset_name" and train:
        key.use({"data.train": file.account.settings["data.train"]})
    monitoring.read_held_out(share)
    file.pass_over("dataset_test_split", "the run has no evaluations")


def _named(file: Section, name: Key, evaluates: bool) -> tuple[list[Source], list[Source]]:
    if not name.is_on:
        return [], []
    config = file.first("dataset_config", "dataset_config_name")
    train = sources.locate(name, config, file["dataset_train_split"])
    if not evaluates:
        return [train], []
    if not train.hub_name:  # of one folder, Sluice takes the files of each split by their names
        if Path(name.text()).is_file():
            name.refuse("a file has no split to evaluate on. Give a folder, or eval_strategy: no")
        file["dataset_test_split"].use({}, "the folder's held-out files")
        return [train], [Source(files=train.files)]
    return [train], [sources.locate(name, config, file["dataset_test_split"])]


def _listed(entry: Section) -> Source:
    source = sources.locate(entry["path"], entry["name"], entry["split"], entry["data_files"])
    if entry["fraction"].is_given:
        source.weight = entry["fraction"].number()
        entry["fraction"].differ("the source's weight; an epoch does not end with the first source")
    entry.apply(RULES)
    return source


def _mixed(entry: Section) -> Source:
    source = sources.locate(entry["id"], entry["config"], entry["split"])
    source.keep_share(entry["weight"])
    if entry["columns"].names() in (["messages"], ["text"]):  # others might fit a format too
        source.format = entry["columns"].names()[0]
        entry["columns"].use({}, f"the source's format is {source.format}")
    entry.apply(RULES)
    return source


def _by_splits(mixer: Key, splits: Key) -> tuple[list[Source], list[Source]]:
    """Each data set has a share of its training splits to take. A split's name tells its use."""
    names = splits.names() or ["train", "test"]
    splits.use({}, "the sources' splits")
    shares = mixer.section()
    train, held_out = [], []
    for name in shares.content:
        for split in names:
            source = Source(hub_name=name, split=split)
            if "train" in split:
                source.keep_share(shares[name])
                train.append(source)
            else:
                held_out.append(source)
        if shares[name].number() == 1:
            shares[name].use({}, "a source")
    return train, held_out
