"""A terminal has one live line, and a log has plain ones, also through mpirun."""

import contextlib
import os
import pty
import re
import subprocess

import pytest

import oracle
from harness import random_records


@pytest.fixture
def brief(sluice):
    settings = {"model.path": sluice.bare_model(oracle.LLAMA), "train.steps": 12, "data.eval": 0.3}
    return sluice.with_output(settings | sluice.records(random_records([9] * 6, oracle.VOCABULARY)))


def on_a_terminal(sluice, command):
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.DEVNULL, "stdout": theirs, "stderr": theirs}
    with subprocess.Popen(command, env=sluice.environment({"TERM": "xterm"}), **streams) as job:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # its way of saying that the other end is closed
            while piece := os.read(ours, 65536):
                shown += piece
    os.close(ours)
    assert job.returncode == 0, shown
    return shown.decode()


@pytest.mark.long_except("None")
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_terminal_keeps_only_the_last_step(sluice, brief, ranks):
    shown = on_a_terminal(sluice, sluice.command("train", brief, ranks))
    for part in ("Loading the weights", "Evaluating", "step  5/12", "Saving step 12", "Exporting"):
        assert part in shown
    lasting = [line.rstrip("\r").rpartition("\x1b[K")[2] for line in shown.split("\n")]
    assert [line[:10] for line in lasting if line.startswith("step")] == ["step 12/12"]
    assert sum(line.startswith("eval at step") for line in lasting) == 2
    assert lasting[-1] == ""


@pytest.mark.long
@pytest.mark.cold
def test_a_log_has_plain_lines_although_mpirun_gives_its_ranks_a_terminal(sluice, brief):
    printed = sluice.train(brief, ranks=2).done.stdout
    assert "\x1b" not in printed
    assert len(re.findall(r"^step ", printed, re.MULTILINE)) == 12
