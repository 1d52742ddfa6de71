"""The output folder keeps what earlier jobs have done, whatever has happened to it since."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from harness import PROGRAM, Run, read_until
from oracle import LLAMA


@pytest.fixture
def brief(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.sequence_length": 8, "train.steps": 6, "train.global_batch": 4}
    return sluice.with_output(settings | {"optimizer.lr": 1e-3})


@pytest.mark.long_except("a torn end")
@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text.replace(b"\n", b"\n\n", 2),
        lambda text: b"?" + text[1:],
        lambda text: text.rstrip(),
        lambda text: text.replace(b"\n", b"\r\n") + b'{"event": "st\0\0\0\n\0',
    ],
    ids=["blank lines", "the first byte", "no last newline", "a torn end"],
)
def test_a_resume_keeps_every_line_of_the_metrics(sluice, brief, damage):
    file = sluice.train(brief | {"train.stop_after": 3}).output / "metrics.jsonl"
    file.write_bytes(damage(file.read_bytes()))
    before = file.read_bytes().splitlines()
    sluice.train(brief)
    lines = [line for line in file.read_bytes().splitlines() if line]
    assert lines[:3] == [line for line in before if line][:3]
    assert [json.loads(line)["step"] for line in lines[1:]] == [2, 3, 4, 5, 6]


@pytest.mark.long
@pytest.mark.parametrize("summary", ["", '{"status": "sto', "[]"])
def test_a_torn_summary_does_not_block_sound_checkpoints(sluice, brief, summary):
    (sluice.train(brief | {"train.stop_after": 3}).output / "summary.json").write_text(summary)
    run = sluice.train(brief)
    assert 'summary.json" is damaged' in run.done.stderr
    assert "Resuming from" in run.done.stdout


def test_a_run_copied_without_its_hidden_files_resumes(sluice, brief):
    first = sluice.train(brief | {"train.stop_after": 3}).output
    copy = shutil.copytree(first, sluice.folder / "copy", ignore=shutil.ignore_patterns(".*"))
    assert "Resuming from" in sluice.train(brief | {"output": copy}).done.stdout


def test_only_a_strangers_files_are_refused_and_they_are_named(sluice, brief):
    output = brief["output"]
    (output / "lost+found").mkdir(parents=True)
    (output / "model").mkdir()
    (output / "model/mine.bin").write_text("keep")
    assert 'did not make: "model"' in sluice.refusal(brief)
    assert "needs that place" in sluice.refusal(brief | {"memory.nvme_paths": output / "model"})
    shutil.rmtree(output / "model")
    sluice.train(brief)


def test_a_killed_run_never_starts_afresh_in_silence(sluice, brief):
    output = sluice.train(brief | {"train.stop_after": 3}).output
    (output / "summary.json").unlink()
    shutil.rmtree(output / "checkpoints")
    assert "had saved step 3, but its checkpoints are gone" in sluice.refusal(brief)

    (output / ".sluice.saved").unlink()  # as if it had been killed before its first save
    metrics = (output / "metrics.jsonl").read_text()
    run = sluice.train(brief | {"optimizer.lr": 1e-4})
    assert "saved no checkpoint, so its steps are taken again" in run.done.stderr
    assert (output / "metrics.jsonl.earlier").read_text() == metrics


@pytest.mark.long
def test_a_save_whose_folder_is_moved_is_made_again(sluice, brief):
    brief |= {"train.steps": 10**6, "checkpoint.every": 1}
    with sluice.start(brief) as job:
        read_until(job, "Saved")
        while True:  # until the job is caught with its shards begun and its manifest not
            job.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, job.pid, os.WSTOPPED)
            begun = list(brief["output"].glob("checkpoints/*.partial/rank-0.safetensors"))
            newest = max(int(path.stem[5:]) for path in brief["output"].glob("checkpoints/*"))
            if (
                begun
                and begun[0].parent.stem == f"step-{newest}"
                and not list(begun[0].parent.glob("manifest*"))
            ):
                break
            job.send_signal(signal.SIGCONT)
            time.sleep(0.001)
        moved = brief["output"].rename(sluice.folder / "moved")
        job.send_signal(signal.SIGCONT)
        read_until(job, f"Saved {moved}")
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    assert job.returncode == 75
    assert not list(moved.glob("checkpoints/*.partial"))


@pytest.mark.long
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_run_outlives_the_moving_or_deleting_of_its_output(sluice, brief, is_deleted):
    brief |= {"train.steps": 10**6, "checkpoint.every": None}
    with sluice.start(brief, ranks=2) as job:
        read_until(job, "step")
        moved = brief["output"].rename(sluice.folder / "moved")
        if is_deleted:
            shutil.rmtree(moved)
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    assert job.returncode == 75
    assert (brief["output"].exists(), moved.exists()) == (is_deleted, not is_deleted)
    run = Run(brief["output"] if is_deleted else moved, None)
    again = brief | {"output": run.output, "train.stop_after": run.summary["step"] + 1}
    assert "Resuming from" in sluice.train(again).done.stdout


@pytest.mark.long
def test_a_killed_saves_leftovers_do_not_block_the_resume(sluice, brief, small_disk):
    brief |= {"output": small_disk / "run", "checkpoint.every": 3, "checkpoint.keep": 1}
    shelf = sluice.train(brief | {"train.stop_after": 3}).output / "checkpoints"
    shutil.copytree(shelf / "step-3", shelf / "step-6.partial")
    shutil.copytree(shelf / "step-3", shelf.parent / "model.sluice-partial/files")
    status = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - 20_000))
    assert sluice.train(brief).checkpoints == ["step-6"]


@pytest.mark.long
def test_a_timed_save_never_takes_the_room_of_the_last_one(sluice, brief, small_disk):
    brief |= {"output": small_disk / "run", "checkpoint.every": [500, "0.000001s"]}
    assert sluice.train(brief | {"output": "roomy"}).done.stdout.count("Saved roomy/check") == 6
    planned = sluice.plan(brief)
    room = planned["checkpoint_bytes"] * 3 // 2 + planned["export_bytes"]
    status = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - room))
    run = sluice.train(brief)
    assert "step 1 is not saved" in run.done.stderr
    assert run.checkpoints == ["step-6"]


@pytest.mark.long
def test_a_resumed_job_holds_no_file_of_a_checkpoint_or_of_the_lock_twice(sluice, brief):
    """NFS cannot remove an open file, and SMB lets no second descriptor read a locked one."""
    brief |= {"train.steps": 10**6, "checkpoint.every": None}
    sluice.train(brief | {"train.stop_after": 1})
    with sluice.start(brief) as job:
        read_until(job, "step")
        held = [str(link.readlink()) for link in Path(f"/proc/{job.pid}/fd").iterdir()]
        job.kill()
    assert not [path for path in held if "/checkpoints/" in path]
    assert held.count(str(brief["output"] / ".sluice")) == 1
    assert (brief["output"] / ".sluice").stat().st_size == 0


@pytest.mark.long
def test_a_checkpoint_that_cannot_be_pruned_is_only_a_warning(sluice, brief, mount):
    brief |= {"checkpoint.every": 2, "checkpoint.keep": 1}
    shelf = sluice.train(brief | {"train.stop_after": 2}).output / "checkpoints"
    mount(shelf / "step-2/busy")
    run = sluice.train(brief)
    assert "cannot remove" in run.done.stderr
    assert run.checkpoints == ["step-2.partial", "step-6"]
    subprocess.run(["umount", shelf / "step-2.partial/busy"], check=True)


@pytest.mark.long
def test_a_limit_on_the_size_of_files_is_reported(sluice, brief):
    sluice.train(brief | {"train.stop_after": 1})
    run = sluice.train(
        brief, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)
    )
    assert "File too large" in run.summary["error"]
    assert run.checkpoints == ["step-1"]


@pytest.mark.long
def test_output_that_cannot_be_written_is_a_failure(sluice, brief):
    prompts = sluice.records([{"input_ids": [1]}] * 2)["data.train"]
    for arguments in (["keys"], ["generate", brief["model.path"], "--prompts", prompts]):
        done = sluice.call(["sh", "-c", '"$@" >/dev/full', "sh", PROGRAM, *arguments])
        assert done.returncode == 1
        assert "cannot write to standard output" in done.stderr


def test_a_batch_too_large_for_the_memory_is_refused_by_name(sluice, brief):
    brief |= {"train.global_batch": 2**24, "data.sequence_length": 32}
    run = sluice.train(brief, status=2, prefix=["prlimit", f"--as={6 * 2**30}"])
    assert "train.global_batch is 16,777,216" in run.done.stderr


@pytest.mark.long
def test_odd_paths_and_numbers_are_taken_or_refused_by_name(sluice, brief):
    assert "expected a string" in sluice.train(brief | {"output": '""'}, status=2).done.stderr
    assert "not UTF-8" in sluice.refusal(brief | {"output": sluice.folder / os.fsdecode(b"\xe9")})
    assert "too large" in sluice.refusal(brief | {"checkpoint.keep": 2**60})
    run = sluice.train(brief | {"output": sluice.folder / "a\x1b[2Jb", "train.seed": 2**63 - 1})
    assert "\x1b" not in run.done.stdout
    assert "a\\x1b[2Jb" in run.done.stdout
    assert "with 1 thread(s) each" in run.done.stdout  # the harness sets OMP_NUM_THREADS
    assert max(run.series("mfu")) <= 1
