"""Signals, kills, stalls and full disks. SLUICE_TEST_KILLS sets the number of random kills."""

import contextlib
import fcntl
import json
import os
import random
import signal
import time
from pathlib import Path

import pytest

from harness import CHECKOUT, Run, assert_same_bits, contents, read_until
from oracle import GPT2, LLAMA, RECIPE


@pytest.fixture
def endless(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.sequence_length": 8, "train.global_batch": 4, "train.steps": 10**6}
    return sluice.with_output(settings | {"checkpoint.every": None})


def rank_process(launcher, rank):
    waiting = [launcher.pid]
    while waiting:
        process = Path(f"/proc/{waiting.pop()}")
        if f"OMPI_COMM_WORLD_RANK={rank}".encode() in (process / "environ").read_bytes().split(
            b"\0"
        ):
            return int(process.name)
        for task in (process / "task").iterdir():
            waiting += (task / "children").read_text().split()
    pytest.skip("finding a rank needs Open MPI")


def assert_stopped_and_resumes(sluice, settings):
    run = Run(settings["output"], None)
    step = run.summary["step"]
    assert (run.summary["status"], run.checkpoints) == ("stopped", [f"step-{step}"])
    resumed = sluice.train(settings | {"train.stop_after": step + 2})
    assert resumed.series("step") == list(range(1, step + 3))


@pytest.mark.long_except("10")
@pytest.mark.parametrize("kind", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_makes_all_save_and_exit_75(sluice, endless, kind):
    with sluice.start(endless, ranks=3) as job:
        read_until(job, "step")
        if kind == signal.SIGUSR1:
            assert "a running job is using (process" in sluice.train(endless, status=2).done.stderr
        os.kill(rank_process(job, 2), kind)
        job.communicate(timeout=120)
    assert job.returncode == 75
    assert_stopped_and_resumes(sluice, endless)


@pytest.mark.long_except("2-launch")
@pytest.mark.parametrize("launcher", [None, "scripts", "launch"])
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_terminals_signals_save_however_long_that_takes(sluice, endless, launcher, kind):
    command = sluice.command("train", endless, ranks=2 if launcher == "scripts" else None)
    if launcher == "launch":
        command = [CHECKOUT / "launch/mpirun.sh", "-n", "2", "--", *command[2:]]
        command = ["env", "--ignore-signal=INT", *command]  # as in another script's background
    with sluice.launch(command, start_new_session=True) as job:
        read_until(job, "step")
        # Left to itself, mpirun kills its ranks two seconds after the signal.
        slow = rank_process(job, 1) if launcher == "scripts" else None
        if slow:
            os.kill(slow, signal.SIGSTOP)
        os.killpg(job.pid, kind)
        if slow:
            time.sleep(2.5)
            os.kill(slow, signal.SIGCONT)
        job.communicate(timeout=120)
    assert job.returncode == 75
    assert_stopped_and_resumes(sluice, endless)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_closed_pipe_loses_nothing(sluice, endless, ranks):
    with sluice.start(endless, ranks) as job:
        read_until(job, "step")
        job.stdout.close()
        if ranks:  # only mpirun finds it closed, and the ranks train on
            metrics = endless["output"] / "metrics.jsonl"
            lines = metrics.read_text().count("\n")
            while metrics.read_text().count("\n") < lines + 50 and job.poll() is None:
                time.sleep(0.05)
            job.terminate()
        assert job.wait(timeout=120) == 75
    assert_stopped_and_resumes(sluice, endless)


@pytest.mark.long
def test_under_nohup_a_dropped_terminal_stops_nothing(sluice, endless):
    command = ["nohup", *sluice.command("train", endless | {"train.stop_after": 200})]
    with sluice.launch(command) as job:
        read_until(job, "step")
        job.send_signal(signal.SIGHUP)
        job.communicate(timeout=120)
    assert (job.returncode, Run(endless["output"], None).summary["step"]) == (0, 200)


@pytest.mark.long
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_second_ctrl_c_or_the_scripts_death_ends_the_ranks_at_once(sluice, endless, is_killed):
    with held_in_start_up(sluice, endless, ranks=2) as (job, _):
        if is_killed:
            job.kill()
        else:
            job.send_signal(signal.SIGINT)
            read_until(job, "sluice: stopping")
            job.send_signal(signal.SIGINT)
        job.communicate(timeout=60)  # which waits for all that hold the pipe
    assert job.returncode not in (0, 75)


@pytest.mark.long_except("15")
@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_job_with_nothing_to_save_yet_ends_at_once(sluice, endless, kind):
    with held_in_start_up(sluice, endless) as (job, _):
        job.send_signal(kind)
        assert job.wait(timeout=60) == -kind


def test_the_time_limit_saves_and_exits_75(sluice, endless):
    run = sluice.train(endless | {"train.max_time": "4s", "checkpoint.every": "0.1s"}, 2, status=75)
    assert f"step-{run.summary['step']}" in run.checkpoints
    assert "the time limit" in run.done.stdout
    manifest = run.output / f"checkpoints/step-{run.summary['step']}/manifest.json"
    assert 0 < json.loads(manifest.read_text())["run"]["save_seconds"] < 4


@pytest.mark.long_except("1")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_stalled_rank_ends_the_job_and_is_named(sluice, endless, rank):
    with sluice.start(endless | {"train.timeout": "5s"}, ranks=2) as job:
        read_until(job, "step")
        os.kill(rank_process(job, rank), signal.SIGSTOP)
        output, _ = job.communicate(timeout=120)
    assert job.returncode == 1
    (message,) = [line for line in output.splitlines() if line.startswith("error: ")]
    assert f"rank {rank}" in message
    assert "step" in message
    assert Run(endless["output"], None).summary["status"] == "failed"


@contextlib.contextmanager
def held_in_start_up(sluice, settings, ranks=None):
    """A job whose first rank waits for its model's config, and the pipe that is to bring it."""
    pipe = sluice.folder / "pipe.json"
    os.mkfifo(pipe)
    with sluice.start(settings | {"model.path": pipe}, ranks) as job, pipe.open("w") as writer:
        yield job, writer


@pytest.mark.long
def test_a_rank_that_stalls_in_start_up_ends_the_job_but_a_slow_one_does_not(sluice, endless):
    with held_in_start_up(sluice, endless | {"train.timeout": "2s"}, ranks=2) as (job, _):
        time.sleep(3)
        assert job.poll() is None
        os.kill(rank_process(job, 1), signal.SIGSTOP)
        output, _ = job.communicate(timeout=120)
    assert job.returncode == 1
    assert "rank 1" in output


@pytest.mark.long
def test_a_job_that_was_slow_to_start_does_not_overwrite_another(sluice, endless):
    with held_in_start_up(sluice, endless) as (job, writer):
        other = sluice.train(endless | {"train.stop_after": 1})
        before = contents(other.output)
        # The config is read again, by then from an ordinary file.
        text = endless["model.path"].read_text()
        endless["model.path"].rename(writer.name)
        writer.write(text)
        writer.close()
        output, _ = job.communicate(timeout=120)
    assert job.returncode == 2
    assert "another job has used" in output
    assert contents(other.output) == before


def test_a_config_may_come_through_a_pipe(sluice, endless):
    (sluice.folder / "piped.json").write_text('{"train": {"stop_after": 1}}')
    program, train, _, *overrides = sluice.command("train", endless)
    script = f'exec "$0" {train} <(cat piped.json) "$@"'
    done = sluice.call(["bash", "-c", script, program, *overrides])
    assert Run(endless["output"], None).summary["step"] == 1, done.stderr


def test_a_run_outlives_its_models_files(sluice, endless):
    with sluice.start(endless) as job:
        read_until(job, "step")
        endless["model.path"].unlink()
        job.send_signal(signal.SIGUSR1)
        job.communicate(timeout=120)
    assert job.returncode == 75
    (config,) = endless["output"].glob("checkpoints/*/config.json")
    assert json.loads(config.read_text()).items() >= LLAMA.items()


def test_ranks_with_different_configs_are_refused(sluice, endless):
    first = sluice.command("train", endless, ranks=1)
    second = sluice.command("train", endless | {"optimizer.lr": 1})
    done = sluice.call([*first, ":", "-n", "1", *second])
    assert done.returncode == 2
    assert "rank 1" in done.stderr
    assert not endless["output"].exists()


@pytest.fixture
def saving(sluice):
    """Six steps, each of which saves a checkpoint and prunes the one before."""
    settings = RECIPE | {"model.path": sluice.bare_model(GPT2), "model.dropout": 0.1}
    settings |= {"data.train": "random", "data.sequence_length": 8, "train.steps": 6}
    settings |= {"checkpoint.every": 1, "checkpoint.keep": 1, "memory.optimizer": "nvme"}
    return settings | {"memory.nvme_paths": sluice.folder / "swap"}


def assert_the_kill_lost_nothing(sluice, victim, step, lines, unbroken):
    """The job was killed after `step`, and `lines` are the last that it printed."""
    folder = victim["output"] / "checkpoints"
    said = [line.split()[1] for line in lines if line.startswith(f"Saved {folder}")]
    whole = [int(path.name[5:]) for path in folder.glob("step-?")]
    assert max(whole, default=0) >= step - 1
    assert all(max(whole) >= int(path[-1]) for path in said)
    assert not list((sluice.folder / "swap").iterdir())

    run = sluice.train(victim)
    assert "damaged" not in run.done.stderr
    assert_same_bits(run, unbroken)


def kill_once_it_has_made(sluice, settings, path):
    """Returns the job's lines, or None if it has run past that. The kernel stops the job in each
    call that adds a name to a folder on the way to `path`. But the signal goes to the main thread,
    so on a busy machine the one that saves may get a little further."""
    folders = [folder for folder in path.parents if folder.is_relative_to(settings["output"])]
    settings["output"].mkdir()
    held = ["sh", "-c", 'kill -STOP $$ && exec "$@"', "sh", *sluice.command("train", settings)]
    with sluice.launch(held) as job, contextlib.ExitStack() as watches:
        while True:
            change = os.waitid(os.P_PID, job.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if change.si_code != os.CLD_STOPPED:
                return None
            if path.exists():
                job.kill()
                assert job.wait() == -signal.SIGKILL
                return job.stdout.readlines()
            while folders and folders[-1].exists():
                watch = os.open(folders.pop(), os.O_RDONLY)
                watches.callback(os.close, watch)
                fcntl.fcntl(watch, fcntl.F_SETOWN, job.pid)
                fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGSTOP)
                fcntl.fcntl(watch, fcntl.F_NOTIFY, fcntl.DN_CREATE | fcntl.DN_MULTISHOT)
            job.send_signal(signal.SIGCONT)


def test_kill_9_inside_a_save_never_loses_a_published_checkpoint(sluice, saving):
    unbroken = sluice.train(saving)
    for step, made, left in [
        (1, "step-1.partial", ["step-1.partial"]),
        (3, "step-3.partial/rank-0.safetensors", ["step-2", "step-3.partial"]),
        (4, "step-4.partial/manifest.json", ["step-3", "step-4.partial"]),
        (6, "step-6", ["step-5", "step-6"]),  # it is published, and the older one is not yet pruned
    ]:
        for _ in range(20):
            victim = sluice.with_output(saving)
            lines = kill_once_it_has_made(sluice, victim, victim["output"] / "checkpoints" / made)
            if lines is not None and Run(victim["output"], None).checkpoints == left:
                break
        else:
            pytest.fail(f"no kill has landed where it leaves {left}")
        assert_the_kill_lost_nothing(sluice, victim, step, lines, unbroken)


@pytest.mark.long
def test_kill_9_at_a_random_moment_never_loses_a_published_checkpoint(sluice, saving):
    unbroken = sluice.train(saving)
    generator = random.Random(0)
    for _ in range(int(os.environ.get("SLUICE_TEST_KILLS", "5"))):
        victim = sluice.with_output(saving)
        with sluice.start(victim) as job:
            # A save starts as soon as its step's line is out.
            step = generator.randint(1, 6)
            read_until(job, f"step {step}/")
            time.sleep(generator.expovariate(1 / 0.008))
            job.kill()
            lines = job.stdout.readlines()
        assert_the_kill_lost_nothing(sluice, victim, step, lines, unbroken)


def test_a_disk_that_fills_leaves_the_older_checkpoints_whole(sluice, endless, small_disk):
    endless |= {"output": small_disk / "run", "checkpoint.every": 20}
    assert "needs 21 checkpoint(s)" in sluice.refusal(endless | {"checkpoint.keep": 20})

    with sluice.start(endless, ranks=2) as job:
        read_until(job, "Saved")
        # Room for the metrics, but not for a checkpoint. A save may be under way or being pruned,
        # so the disk is topped up for as long as the job lives.
        with (small_disk / "filler").open("ab", buffering=0) as filler:
            for line in job.stdout:
                if line.startswith("error: "):
                    break
                status = os.statvfs(small_disk)
                with contextlib.suppress(OSError):
                    filler.write(bytes(max(0, status.f_bavail * status.f_frsize - 100_000)))
        job.communicate(timeout=120)
    assert job.returncode == 1
    assert "No space left" in line
    assert str(small_disk) in line

    (small_disk / "filler").unlink()
    left = Run(endless["output"], None).checkpoints
    assert left
    for name in left:
        sluice.tool("inspect", small_disk / "run/checkpoints" / name, "--verify")
