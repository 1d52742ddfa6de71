"""The event files, as TensorBoard's own readers find them."""

import math
import shutil

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from harness import random_records
from oracle import LLAMA, VOCABULARY


def scalars(board, tag):
    return [(event.step, event.value) for event in board.Reload().Scalars(tag)]


def as_fp32(events, key):
    return [(event["step"], float(np.float32(event[key]))) for event in events]


def test_each_step_appears_once_after_a_resume(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.eval": "random", "train.eval_every": 65, "data.sequence_length": 2}
    settings |= {"train.steps": 130, "train.global_batch": 1, "schedule.type": "linear"}
    settings = sluice.with_output(settings | {"checkpoint.every": 65})
    folder = settings["output"] / "tensorboard"

    # As if the job had died in the middle of a write, well after its last checkpoint.
    sluice.train(settings | {"train.stop_after": 129})
    watching = EventAccumulator(str(folder))
    assert len(scalars(watching, "train/loss")) == 129
    shutil.rmtree(settings["output"] / "checkpoints/step-129")
    (first,) = folder.iterdir()
    first.write_bytes(first.read_bytes()[:-5])
    run = sluice.train(settings)

    steps = run.events("step")
    for board in (watching, EventAccumulator(str(folder))):
        for key in ("loss", "grad_norm", "lr", "loss_scale", "tokens_per_second"):
            assert scalars(board, f"train/{key}") == as_fp32(steps, key)
        assert scalars(board, "eval/loss") == as_fp32(run.events("eval"), "loss")
        assert len(scalars(board, "wait_seconds/update")) == 130

    # Those readers forget what a restart takes back. This one does not.
    written = [
        event.step
        for file in sorted(folder.iterdir())
        for event in LegacyEventFileLoader(str(file)).Load()
        if any(value.tag == "train/loss" for value in event.summary.value)
    ]
    assert written == list(range(1, 131))


def test_a_skipped_step_is_marked(sluice):
    records = random_records([5] * 2, VOCABULARY)
    records[1]["labels"] = [-100] * 5
    settings = {"model.path": sluice.bare_model(LLAMA), "train.global_batch": 1}
    run = sluice.train(settings | sluice.records(records))
    board = EventAccumulator(str(run.output / "tensorboard"))
    assert scalars(board, "train/skipped") == [(1, 0), (2, 1)]
    assert math.isnan(scalars(board, "train/loss")[1][1])
