"""The commands that the trainer runs.

Each imports its own library, so that it starts sooner and needs only that one installed.
"""

import functools
import gc
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from sluice._data import channel
from sluice._data.channel import Reply
from sluice._data.errors import InputError, RecordError, UnusableRecordError, WorkerError, excerpt
from sluice._data.watchdog import RunawayTemplateError, watching_templates


def encode(request_json: str, tokenizer_name: str, *files: str) -> None:
    """Sends the tokens of the files, each given as the five fields of a Source.

    A batch takes two results: where it ends, with the encode stats so far, and then its content.
    """
    from sluice._data.batch import EncodeStats
    from sluice._data.columns import FORMATS_BY_USE, Columns
    from sluice._data.encoder import Encoder
    from sluice._data.pipeline import Pipeline
    from sluice._data.source import Source

    request = json.loads(request_json)
    sources = [
        Source(int(number), layout, Path(path), compression, dataset)
        for number, layout, compression, path, dataset in (
            files[at : at + 5] for at in range(0, len(files), 5)
        )
    ]
    encoder = Encoder(tokenizer_name, **request["encoder"])
    loaded = encoder.preload()
    if loaded and loaded.end_id is None and tokenizer_name != "bytes":
        channel.send(
            Reply.WARNING,
            f'the tokenizer "{tokenizer_name}" names no end token, so none ends a text. '
            "To have one, set eos_token in a tokenizer_config.json beside it",
        )
    formats = FORMATS_BY_USE[encoder.use]
    columns = Columns(
        request["format"],
        request["columns"],
        formats,
        takes_images=encoder.takes_images,
        keeps_all=encoder.keeps_columns,
    )
    pipeline = Pipeline(encoder, columns, request["skip_bad_records"])
    stats = EncodeStats(**request["notes"])
    for place, batch in pipeline.run(sources, request["skipped"]):
        stats.extend(batch.stats)
        channel.send(Reply.RESULT, json.dumps(place._asdict() | {"notes": vars(stats)}))
        channel.send(Reply.RESULT, bytes(batch.content))


def decode(tokenizer_json: str, vocabulary: str, *lists: str) -> None:
    """Sends the text of each JSON list of ids."""
    from sluice._data import tokenizer

    backend = tokenizer.load(Path(tokenizer_json), int(vocabulary)).backend
    for ids in lists:
        text = backend.decode(json.loads(ids), skip_special_tokens=False)
        channel.send(Reply.RESULT, text.encode())


def prompts(request_json: str, tokenizer_name: str) -> None:
    """Sends the ids of some texts with the tokens that end an answer, then each token's bytes."""
    from sluice._data import prompting, spelling, text
    from sluice._data.encoder import Encoder

    request = json.loads(request_json)
    encoder = Encoder(tokenizer_name, **request["encoder"])
    tokenizer = encoder.tokenizer
    reader = prompting.Reader(request["format"], request["columns"], encoder.takes_images)
    all_ids, attachments, ends = [], [], {tokenizer.end_id}
    for prompt in request["prompts"]:
        attachment = ""
        try:
            if request["as_chat"]:
                with watching_templates():
                    ids, attachment, turn_end = encoder.prompt(reader.as_chat(prompt))
                ends.add(turn_end)
            else:
                ids = [*tokenizer.prefix, *text.encode(tokenizer.backend, reader.as_text(prompt))]
        except (RecordError, UnusableRecordError, RunawayTemplateError) as problem:
            raise InputError(f"the prompt {excerpt(prompt)} {problem}") from problem
        all_ids.append(ids)
        attachments.append(attachment)
    end_ids = sorted(end for end in ends if end is not None)
    channel.send(
        Reply.RESULT,
        json.dumps({"ids": all_ids, "attachments": attachments, "end_tokens": end_ids}),
    )
    channel.send(Reply.RESULT, spelling.table(tokenizer.backend))


def add_tokens(tokens_json: str, cache: str, tokenizer_json: str, *files: str) -> None:
    """Sends the folder of a tokenizer with more tokens, then their ids. Each file has a name."""
    from sluice._data import added_tokens

    paths = dict(zip(files[::2], map(Path, files[1::2]), strict=True))
    folder, ids = added_tokens.add(
        json.loads(tokens_json), Path(cache), Path(tokenizer_json), paths
    )
    channel.send(Reply.RESULT, str(folder))
    channel.send(Reply.RESULT, json.dumps(ids))


def final_values(*texts: str) -> None:
    """Sends the final value of each text, as the `number` reward reads it."""
    from sluice._rewards.number import final_value

    for text in texts:
        channel.send(Reply.RESULT, final_value(text) or "")


def rewards(functions_json: str) -> None:
    """Loads the reward functions, which are given by name, and then answers each request."""
    from sluice._rewards.judge import Judge, load
    from sluice._rewards.stop_signals import StopSignals

    signals = StopSignals()
    channel.keep_to_itself()
    sys.stdout = sys.stderr  # the same place, but with no buffer that a failure would lose
    judge = Judge({name: load(place) for name, place in json.loads(functions_json).items()})
    for request in channel.requests():
        channel.send(Reply.RESULT, signals.undisturbed(functools.partial(judge, request)))


def fetch(name: str, *patterns: str, weights: bool) -> None:
    """Sends the folder of a hub model, once it holds the files asked for."""
    from sluice._data import hub

    channel.send(Reply.RESULT, str(hub.fetch(name, patterns, weights=weights, bars=hub.Progress)))


def store_dataset(kind: str, place: str, config: str, split: str, key: str, stem: str) -> None:
    """Sends the path of a new file with a split of a "hub" data set or a "saved" one."""
    if importlib.util.find_spec("datasets") is None:
        raise InputError(
            f"Python ({sys.executable}) lacks the datasets library, which reads it. "
            "Run `pip install 'sluice[datasets]'`"
        )
    from sluice._data import dataset_file, dataset_library

    table = dataset_library.open_split(place, config, split, key, is_saved=kind == "saved")
    channel.send(Reply.RESULT, str(dataset_file.write(table, Path(stem))))


def require_trackers(*names: str) -> None:
    """Sends an empty result, if their clients are installed."""
    from sluice._tracking import tracker

    for name in names:
        tracker.require(name)
    channel.send(Reply.RESULT, "")


def track(tracker: str, output: str, project: str, name: str, steps_done: str) -> None:
    """Sends a run to one tracker as it goes, and answers each request with the news of that."""
    from sluice._tracking.follower import Follower, serve

    serve(Follower(tracker, project, name, Path(output), resumes=int(steps_done) > 0))


def convert(file: str, tool: str, ranks: str, *ignored: str) -> None:
    """Sends the verdicts on another trainer's file, and then the config that it amounts to."""
    from sluice import _convert

    conversion = _convert.convert(file, tool, int(ranks), ignored)
    channel.send(Reply.RESULT, conversion.table())
    channel.send(Reply.RESULT, conversion.config())


COMMANDS: dict[str, Callable[..., None]] = {
    "encode": encode,
    "decode": decode,
    "prompts": prompts,
    "add-tokens": add_tokens,
    "final-values": final_values,
    "rewards": rewards,
    "convert": convert,
    "store-dataset": store_dataset,
    "require-trackers": require_trackers,
    "track": track,
    "fetch": functools.partial(fetch, weights=False),
    "fetch-model": functools.partial(fetch, weights=True),
}


def main(command: str) -> None:
    """Runs one command, and turns the user's errors into a refusal."""
    channel.end_with_parent()
    if channel.is_closed():  # it ended before that took effect
        sys.exit(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
    gc.set_threshold(50_000)  # else a third of the time of an import goes into collecting
    try:
        COMMANDS[command](*channel.arguments())
    except InputError as problem:
        channel.send(Reply.REFUSAL, str(problem))
    except WorkerError as problem:
        channel.send(Reply.FAILURE, str(problem))
    except ModuleNotFoundError as problem:
        channel.send(
            Reply.REFUSAL,
            f"Python ({sys.executable}) lacks the package {problem.name}. Run `make build`, or set "
            "SLUICE_PYTHON to an interpreter that has it",
        )
    except ConnectionError:
        sys.exit(1)  # the trainer is gone, and nobody is left to tell
