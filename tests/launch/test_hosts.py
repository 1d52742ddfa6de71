"""launch/mpirun.sh and `sluice doctor` across two hosts, whose link is slow or fails."""

import json
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import oracle
import test_mesh
from harness import CHECKOUT, PROGRAM, Run, random_records, read_until

pytestmark = pytest.mark.long

HOSTS = Path(__file__).with_name("hosts.sh")
MODEL = oracle.LLAMA | {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4}
STEPS = oracle.RECIPE | {"train.global_batch": 8, "train.micro_batch": 1, "train.sweep": 1}


class Hosts:
    def __init__(self, sluice):
        self.sluice = sluice
        self.script = [HOSTS, sluice.folder]
        self.file = sluice.folder / "hostfile"
        self.file.write_text("n1\nn2\n")
        self.ssh = sluice.folder / "ssh"
        self.ssh.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, self.script))} ssh "$@"\n')
        self.ssh.chmod(0o755)

    def on(self, host, *command):
        return subprocess.check_output([*self.script, "on", host, *command], text=True)

    def shape(self, rate):
        for link in ("v1", "v2"):
            queue = ["root", "tbf", "rate", rate, "burst", "32kb", "latency", "100ms"]
            self.on("ctl", "tc", "qdisc", "add", "dev", link, *queue)

    def received(self, host):
        (link,) = json.loads(self.on(host, "ip", "-json", "-stats", "link", "show", "eth0"))
        return link["stats64"]["rx"]["bytes"]

    def has_ranks(self, host):
        keeper = (self.sluice.folder / f"{host}.pid").read_text().strip()
        living = ["pgrep", "--ns", keeper, "--nslist=uts", "--runstates=R,S,D", "--exact", "sluice"]
        return subprocess.run(living, capture_output=True).returncode == 0

    def mpirun(self, launcher):
        """Two ranks on each host, with the MPI that the program was built with."""
        if "libmpich" in subprocess.check_output(["ldd", PROGRAM], text=True):
            options = ["-launcher-exec", self.ssh, "-f", self.file, "-ppn", "2"]
            options += ["-genv", "UCX_TLS", "tcp,self"]  # or it sees through to the one machine
        else:
            options = ["--mca", "plm_rsh_agent", self.ssh, "--hostfile", self.file]
            options += ["--map-by", "ppr:2:node"]
        ranks = 2 * len(self.file.read_text().split())
        return [*self.script, "on", "ctl", CHECKOUT / launcher, *options, "-n", str(ranks)]

    def training(self, settings):
        _program, _train, *arguments = self.sluice.command("train", settings)
        return [*self.mpirun("launch/mpirun.sh"), "--", *arguments]

    def bytes_in_a_step(self, settings):
        """That one host receives, in a run of twelve."""
        with self.sluice.launch(self.training(settings)) as job:
            # The job waits for nobody, so each count may include a little of the next step.
            read_until(job, "step  1/")
            before = self.received("n1")
            read_until(job, "step 11/")
            each = (self.received("n1") - before) / 10
            rest = job.stdout.read()
            assert job.wait() == 0, rest
        return each


@pytest.fixture
def hosts(sluice):
    if not all(map(shutil.which, ("ip", "tc", "nsenter"))):
        pytest.skip("several hosts need ip, tc and nsenter")
    made = Hosts(sluice)
    try:
        if (started := sluice.call([*made.script, "up"])).returncode != 0:
            pytest.skip(f"several hosts take root and namespaces: {started.stderr}")
        yield made
    finally:
        sluice.call([*made.script, "down"])


def settings_for(sluice, steps, model=MODEL, length=8):
    records = random_records([length] * 8 * steps, oracle.VOCABULARY)
    settings = {"model.path": oracle.save_model(model, sluice.folder / "model")}
    return sluice.with_output(settings | sluice.records(records) | STEPS), records


@pytest.mark.parametrize("shards", [4, "auto"])
def test_the_bytes_that_cross_are_the_planners_and_a_slow_link_gets_replicas(sluice, hosts, shards):
    hosts.shape("300mbit")
    settings, _ = settings_for(sluice, steps=12)
    settings |= {"train.shard_ranks": shards}
    each = hosts.bytes_in_a_step(settings)
    chosen = Run(settings["output"], None).summary["plan"]["shard_ranks"]
    assert chosen == (2 if shards == "auto" else 4)
    plan = sluice.plan(settings | {"train.shard_ranks": chosen}, "--ranks=4", "--nodes=2")
    # A host has two ranks. TCP's headers add up to 5%.
    assert each == pytest.approx(2 * plan["network_bytes"] * 1.025, rel=0.08)


def test_tokens_reach_their_experts_without_leaving_the_host(sluice, hosts):
    hosts.shape("300mbit")
    model = test_mesh.mixture("qwen3_moe") | {"max_position_embeddings": 128}
    settings, _ = settings_for(sluice, steps=12, model=model, length=128)
    settings |= test_mesh.mesh(4, experts=2) | {"train.sweep": 2}
    plan = sluice.plan(settings, "--ranks=4", "--nodes=2")
    crossing = hosts.bytes_in_a_step(settings)
    assert crossing == pytest.approx(2 * plan["network_bytes"] * 1.025, rel=0.08)


def test_a_host_that_drops_out_is_named_and_the_rest_go_on(sluice, hosts):
    hosts.shape("100mbit")  # so that the run is far from its end when the link goes
    settings, records = settings_for(sluice, steps=12)
    settings |= {"checkpoint.every": 2, "train.timeout": "8s"}
    with sluice.launch(hosts.training(settings)) as job:
        read_until(job, "step  5/")
        hosts.on("ctl", "ip", "link", "set", "v2", "down")
        assert re.search("rank [23] on n2", read_until(job, "error: "))
        assert job.wait(timeout=120) == 1
    # Nobody can tell the ranks that are cut off, but they must not keep their GPUs.
    deadline = time.monotonic() + 60
    while hosts.has_ranks("n2"):
        assert time.monotonic() < deadline
        time.sleep(0.2)

    hosts.file.write_text("n1\n")
    done = sluice.call(hosts.training(settings), {"SLUICE_BINARY": str(PROGRAM)})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Resuming" in done.stdout
    trained = oracle.train(settings["model.path"], records, STEPS)
    oracle.assert_matches(Run(settings["output"], done), trained)


def test_doctor_checks_all_ranks_and_finds_a_folder_that_is_not_shared(sluice, hosts):
    doctor = [*hosts.mpirun("scripts/mpirun.sh"), PROGRAM, "doctor", "--cpu"]
    done = sluice.call(doctor)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((sluice.folder / "sluice-doctor.json").read_text())
    assert [rank["host"] for rank in report["ranks"]] == ["n1", "n1", "n2", "n2"]
    assert {"all-reduce", "all-to-all", "between nodes"} <= report["bytes_per_second"].keys()
    assert report["losses"]["all ranks"] == pytest.approx(report["losses"]["one rank"], abs=1e-4)
    assert len(report["losses"]["one rank"]) == 10
    assert not list(sluice.folder.glob("sluice-doctor-*"))
    assert "train.steps" not in done.stderr  # the tiny run's settings are not the user's

    done = sluice.call([*doctor, "--shared=/dev/shm"])
    assert done.returncode == 1
    assert "n2 does not see" in done.stderr


def test_doctor_reports_a_disk_or_a_shared_folder_that_is_not_there(sluice):
    (sluice.folder / "file").touch()
    flags = ["--cpu", "--nvme=file/swap", "--shared=typo"]
    done = sluice.call([CHECKOUT / "scripts/mpirun.sh", "-n", "2", PROGRAM, "doctor", *flags])
    assert done.returncode == 1
    disk, folder = json.loads((sluice.folder / "sluice-doctor.json").read_text())["faults"]
    assert "file/swap" in disk
    assert "no such folder" in folder
    assert not (sluice.folder / "typo").exists()
