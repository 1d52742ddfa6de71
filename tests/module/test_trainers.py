"""Starts the jobs that run cases_trainers*.py, and the example."""

import json
import sys

import pytest

from harness import CHECKOUT

PYTEST = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"]
CASES = sorted(CHECKOUT.glob("tests/module/cases_trainers*.py"))
# trl reports each trainer that is made to the hub.
ENVIRONMENT = {
    "PYTHONPATH": str(CHECKOUT / "python"),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
ALONE = [sys.executable]
MPIRUN = [CHECKOUT / "scripts/mpirun.sh", "-n", "3", sys.executable]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def run(sluice, *command):
    done = sluice.call(command, ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_one_rank_matches_the_plain_trainers(sluice):
    assert " passed" in run(sluice, *ALONE, *PYTEST, *CASES)


@pytest.mark.long
def test_three_ranks_match_them_under_mpirun(sluice):
    assert run(sluice, *MPIRUN, *PYTEST, *CASES).count(" passed") == 3


@pytest.mark.long
def test_two_ranks_match_them_under_torchrun(sluice):
    chosen = ["-k", "logs_metrics or sft_is_trls or resumed_run"]
    assert run(sluice, *TORCHRUN, *PYTEST, *CASES, *chosen).count(" passed") == 2


@pytest.mark.long
def test_the_example_learns(sluice):
    run(sluice, *ALONE, CHECKOUT / "examples/python/trainer.py")
    output = sluice.folder / "runs/trainer"
    assert json.loads((output / "checkpoint-30/trainer_state.json").read_text())["best_metric"] < 1
    assert (output / "model.safetensors").exists()
