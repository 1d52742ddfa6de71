"""launch/mpirun.sh, and what it shares with the batch script."""

import json
import subprocess
import sys

import pytest

from harness import CHECKOUT, PROGRAM, Run, random_records

SCRIPT = CHECKOUT / "launch/mpirun.sh"


def launch(sluice, *arguments, **variables):
    return sluice.call([SCRIPT, *arguments], {"SLUICE_BINARY": str(PROGRAM)} | variables)


def mpirun_arguments(sluice, *arguments, **variables):
    printer = sluice.folder / "print-arguments"
    printer.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    printer.chmod(0o755)
    done = launch(sluice, *arguments, MPIEXEC=str(printer), **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_it_trains_with_a_rank_for_each_gpu_and_swaps_to_the_sites_disk(sluice):
    output, disk = sluice.folder / "a $run; *", sluice.folder / "local disk"
    settings = sluice.records(random_records([8] * 4, vocabulary=256)) | {
        "output": output,
        "model.path": CHECKOUT / "configs/models/byte-llama.json",
        "model.tokenizer": "bytes",
        "data.sequence_length": 8,
        "train.global_batch": 2,
        "memory.optimizer": "nvme",
    }
    _program, _train, *arguments = sluice.command("train", settings)

    done = launch(sluice, *arguments, CUDA_VISIBLE_DEVICES="0,1", SLUICE_NVME=str(disk))

    assert done.returncode == 0, done.stderr
    summary = Run(output, done).summary
    assert (summary["status"], summary["step"], summary["ranks"]) == ("finished", 2, 2)
    assert json.loads((output / "config.json").read_text())["memory"]["nvme_paths"] == [str(disk)]


def test_the_users_own_rank_count_wins(sluice):
    words = mpirun_arguments(sluice, "-n", "3", "--", "c.json", CUDA_VISIBLE_DEVICES="0,1")
    assert words[:2] == ["-n", "3"]
    assert not {"--map-by", "-ppn"} & set(words)


def test_the_users_own_disks_win(sluice):
    sluice.config.write_text('{"memory": {"nvme_paths": ["/own"]}}')
    words = mpirun_arguments(sluice, sluice.config, SLURM_TMPDIR="/site")
    assert words[-2:] == ["train", str(sluice.config)]


def test_options_without_their_end_mark_are_refused(sluice):
    done = launch(sluice, "-n", "2", sluice.config)
    assert done.returncode == 2
    assert "[mpirun options --] CONFIG" in done.stderr


@pytest.mark.parametrize(
    ("config", "overrides", "output"),
    [
        ('{} // "output": "no"', [], "runs/tuned"),
        ('\ufeff{"output": "a//b,}", /* "output": "no" */}', [], "a//b,}"),
        ('{"output": "a"}', ["output=b", "output=1e3"], "1e3"),
        ("{}", ['output="a=b"'], "a=b"),
    ],
)
def test_the_scripts_find_the_output_as_sluice_does(tmp_path, config, overrides, output):
    file = tmp_path / "tuned.json"
    file.write_text(config, encoding="utf-8")
    command = [sys.executable, CHECKOUT / "launch/setting.py", "output", file, *overrides]
    assert subprocess.check_output(command, text=True) == output + "\n"


@pytest.mark.parametrize(
    ("config", "output"),
    [("output: 010 # no", "010"), ("\ufeffoutput: 'a: b'\r\n", "a: b"), ("a: [", "runs/tuned")],
)
def test_the_scripts_read_yaml_too(tmp_path, config, output):
    file = tmp_path / "tuned.YML"
    file.write_text(config, encoding="utf-8")
    command = [sys.executable, CHECKOUT / "launch/setting.py", "output", file]
    assert subprocess.check_output(command, text=True) == output + "\n"
