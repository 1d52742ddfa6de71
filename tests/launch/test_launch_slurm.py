"""launch/train.sbatch and srun, on a real Slurm with two nodes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from harness import CHECKOUT, PROGRAM, Run, contents, random_records

pytestmark = pytest.mark.long

NEEDED = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "nsenter")
FOUR_RANKS = ("--nodes=2", "--ntasks-per-node=2")
MODEL = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 256,
}


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {
            "SLUICE_BINARY": str(PROGRAM),
            "OMPI_MCA_mpi_yield_when_idle": "1",  # there may be more ranks than cores
        }

    def script(self, *arguments, cwd=None, **variables):
        return subprocess.run(
            [Path(__file__).with_name("slurm-cluster.sh"), self.folder, *arguments],
            cwd=cwd,
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )

    def run(self, *command, **options):
        done = self.script("on", "ctl", *command, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, folder, options, *arguments, **variables):
        script = CHECKOUT / "launch/train.sbatch"
        command = ["sbatch", "--parsable", *options, script, *arguments]
        return Job(self, self.run(*command, cwd=folder, **variables), folder)


class Job:
    def __init__(self, slurm, number, folder):
        self.slurm = slurm
        self.number = number
        self.log_file = folder / f"slurm-{number}.out"

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def __getitem__(self, field):
        words = self.slurm.run("scontrol", "show", "job", self.number).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{field}="))

    def has_ended(self):
        return self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    def wait_until(self, condition):
        deadline = time.monotonic() + 240
        while True:
            too_late = self.has_ended() or time.monotonic() > deadline
            if condition():
                return
            assert not too_late, self.log
            time.sleep(0.2)

    def outcome(self):
        """The exit status, and how often the job was requeued."""
        self.wait_until(self.has_ended)
        return int(self["ExitCode"].partition(":")[0]), int(self["Restarts"])


def running_cluster(**variables):
    if os.geteuid() != 0:
        pytest.skip("starting Slurm takes root")
    if missing := [program for program in NEEDED if not shutil.which(program)]:
        pytest.skip(f"Slurm cannot start without {', '.join(missing)}")
    with tempfile.TemporaryDirectory(prefix="slurm") as folder:  # munge refuses pytest's folders
        cluster = Slurm(folder)
        try:
            if (started := cluster.script("up", **variables)).returncode != 0:
                pytest.skip(f"Slurm cannot start here: {started.stderr}")
            yield cluster
        finally:
            cluster.script("down")


@pytest.fixture(scope="module")
def slurm():
    yield from running_cluster()


@pytest.fixture(scope="module")
def slurm_with_gpus():
    yield from running_cluster(GPUS="1")


def write_config(sluice, **train):
    """A run that does not end by itself, so no test has to race it."""
    settings = sluice.records(random_records([8] * 50, vocabulary=256)) | {
        "model": {"path": sluice.bare_model(MODEL), "tokenizer": "bytes"},
        "data.cache": sluice.folder / "cache",
        "data.sequence_length": 8,
        "train": {"device": "cpu", "steps": 100_000, "global_batch": 6, **train},
        "optimizer.lr": 1e-3,
        "memory.optimizer": "nvme",
        "checkpoint.every": None,
    }
    sluice.config.write_text(json.dumps(settings, default=str))


def test_a_signalled_job_is_requeued_and_ends_like_an_unbroken_one(sluice, slurm):
    def submit(run):
        arguments = [sluice.config, f"output={run.output.name}"]
        return slurm.submit(sluice.folder, FOUR_RANKS, *arguments, SLUICE_NVME=str(sluice.folder))

    broken, unbroken = (Run(sluice.folder / name, None) for name in ("a $broken run", "unbroken"))
    write_config(sluice, shard_ranks=2)  # auto would follow the measured rates
    job = submit(broken)
    job.wait_until((broken.output / "metrics.jsonl").exists)

    # The closed partition holds the requeued job until the config says where the run ends.
    slurm.run("scontrol", "update", "PartitionName=main", "State=DOWN")
    try:
        slurm.run("scancel", "--signal=USR1", job.number)
        job.wait_until(lambda: job["JobState"] == "PENDING")
        stopped_at = broken.summary["step"]
        last = stopped_at + 5
        write_config(sluice, shard_ranks=2, stop_after=last)
    finally:
        slurm.run("scontrol", "update", "PartitionName=main", "State=UP")
    reference = submit(unbroken)

    assert job.outcome() == (0, 1), job.log
    assert reference.outcome() == (0, 0), reference.log
    assert f"Resuming from {broken.output.name}/checkpoints/step-{stopped_at}\n" in job.log
    assert broken.summary["ranks"] == 4
    assert broken.series("step") == list(range(1, last + 1))
    assert broken.series("loss") == unbroken.series("loss")
    for rank in range(4):
        file = f"checkpoints/step-{last}/rank-{rank}.safetensors"
        assert (broken.output / file).read_bytes() == (unbroken.output / file).read_bytes()


def test_a_stopped_job_is_requeued_only_if_it_has_saved_new_work(sluice, slurm):
    # A stand-in, which adds to DPO's reference the first time, and then saves nothing.
    program = sluice.folder / "stand-in"
    output = sluice.folder / "runs" / sluice.config.stem
    program.write_text(f"""#!/bin/sh
[ -e seen ] || echo more >>{output}/reference/table
echo "$SLURM_CPUS_PER_TASK $SLURM_JOB_END_TIME" >seen
exit 75
""")
    program.chmod(0o755)
    (output / "checkpoints/step-0").mkdir(parents=True)
    (output / "reference").mkdir()
    (output / "reference/table").touch()
    (output / "summary.json").write_text(json.dumps({"status": "stopped"}, indent=2))

    submitted = time.time()
    job = slurm.submit(sluice.folder, ["--time=60"], sluice.config, SLUICE_BINARY=str(program))

    assert job.outcome() == (75, 1), job.log
    assert "no new checkpoint" in job.log
    cpus, deadline = map(int, (sluice.folder / "seen").read_text().split())
    assert cpus == 4  # the whole node, for its one rank
    assert submitted - 1 <= deadline - 3600 <= time.time()


@pytest.mark.parametrize(
    ("options", "ranks", "visible"),
    [
        ([], 4, "0,1,2,3"),
        (["--gpus-per-node=2"], 2, "0,1"),
        (["--gres=gpu:mock:3"], 3, "0,1,2"),
        (["--nodes=1", "--ntasks=4", "--gpus-per-task=1"], 4, "0,1,2,3"),
    ],
)
def test_a_rank_for_each_gpu_sees_them_all(sluice, slurm_with_gpus, options, ranks, visible):
    program = sluice.folder / "stand-in"
    program.write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" >"seen-$SLURM_PROCID"')
    program.chmod(0o755)
    job = slurm_with_gpus.submit(sluice.folder, options, sluice.config, SLUICE_BINARY=str(program))
    assert job.outcome() == (0, 0), job.log
    assert [it.read_text().strip() for it in sluice.folder.glob("seen-*")] == [visible] * ranks


def test_the_binding_that_later_slurms_export_for_gpus_per_task_is_dropped(sluice, slurm_with_gpus):
    """The variables are those of Slurm 24.11, whichever version runs this."""
    program = sluice.folder / "stand-in"
    program.write_text('#!/bin/sh\nenv >"seen-$SLURM_PROCID"')
    program.chmod(0o755)
    options = ["--nodes=1", "--ntasks=4", "--gpus-per-node=4"]
    variables = {"SLURM_TRES_BIND": "gres/gpu:per_task:1", "SLURM_TRES_PER_TASK": "gres/gpu=1"}
    variables["SLUICE_BINARY"] = str(program)
    job = slurm_with_gpus.submit(sluice.folder, options, sluice.config, **variables)
    assert job.outcome() == (0, 0), job.log
    assert "per_task:1" not in (sluice.folder / "seen-0").read_text()


def test_srun_with_the_wrong_mpi_is_refused_before_anything_is_written(sluice, slurm):
    write_config(sluice, stop_after=1)
    before = contents(sluice.folder)
    train = [PROGRAM, "train", sluice.config, f"memory.nvme_paths={sluice.folder}"]

    done = slurm.script("on", "ctl", "srun", "--nodes=2", "--mpi=none", *train, cwd=sluice.folder)

    assert done.returncode == 2, done.stderr
    assert "use srun --mpi=pmi" in done.stderr
    assert contents(sluice.folder) == before
    assert not (sluice.folder / "runs").exists()


def test_a_script_that_shards_its_model_starts_under_srun(sluice, slurm):
    script = sluice.folder / "script.py"
    script.write_text("""
import torch, sluice
model, optimizer = sluice.shard(torch.nn.Linear(1, 1, bias=False), {"train.device": "cpu"})
model(torch.tensor([1.0 + 4 * sluice.rank()])).sum().backward()
print(f"{sluice.rank()} of {sluice.world_size()}: {optimizer.step().grad_norm}")
""")
    mpi = "pmix" if "libopen-pal" in sluice.call(["ldd", PROGRAM]).stdout else "pmi2"
    srun = ["srun", "--nodes=2", f"--mpi={mpi}", sys.executable, script]
    lines = slurm.run(*srun, cwd=sluice.folder).splitlines()
    assert {"0 of 2: 3.0", "1 of 2: 3.0"} <= set(lines)  # the mean of the gradients 1 and 5
