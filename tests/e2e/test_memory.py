"""Memory as the kernel measures it, not as Sluice counts it."""

import fcntl
import sys
from pathlib import Path

import pytest

from harness import OFFLOADED, random_records
from oracle import LLAMA, VOCABULARY

pytestmark = pytest.mark.cold

MIB = 2**20
# 34 million parameters, which is 520 MiB of fp32 state.
WIDE = LLAMA | {
    "hidden_size": 384,
    "intermediate_size": 896,
    "num_hidden_layers": 24,
    "num_attention_heads": 6,
}
BRIEF = {
    "data.train": "random",
    "data.sequence_length": 8,
    "train.steps": 2,
    "train.global_batch": 3,
}


@pytest.fixture(autouse=True)
def _default_allocator(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES")


def resident_peak(sluice, settings, ranks=None):
    """The run, and the most memory that any one of its processes had resident."""
    report = sluice.folder / "peak"
    wrapper = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[2:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], 'w'))"
    )
    run = sluice.train(settings, ranks, prefix=[sys.executable, "-c", wrapper, report])
    return run, int(report.read_text()) * 1024


@pytest.mark.long
@pytest.mark.parametrize("placement", [{}, OFFLOADED], ids=["resident", "offloaded"])
def test_bytes_per_rank_fall_as_one_over_ranks(sluice, placement):
    wide = BRIEF | placement | {"model.path": sluice.bare_model(WIDE, "wide.json")}
    beside_the_share = []
    for ranks in (1, 2, 3):
        run, peak = resident_peak(sluice, wide, ranks)
        share = 16 * run.summary["parameters"] / ranks
        beside_the_share.append(peak - share)
        # The plan also has two whole layers, activations and staging.
        assert share <= sum(run.summary["peak_bytes"].values()) <= share + 80 * MIB
    # The shares are 523, 262 and 174 MiB. One unsharded copy of the weights would be 87 more.
    assert max(beside_the_share) - min(beside_the_share) <= 40 * MIB


def test_state_four_times_the_budgets_trains_from_disk(sluice):
    budgets = {"memory.device_budget": "48MiB", "memory.host_budget": "64MiB"}
    settings = BRIEF | budgets | {"memory.nvme_paths": sluice.folder / "swap"}
    empty = sluice.train(settings | {"model.path": sluice.bare_model(LLAMA)})
    run, peak = resident_peak(sluice, settings | {"model.path": sluice.bare_model(WIDE)})
    assert 16 * run.summary["parameters"] >= 4 * (48 + 64) * MIB
    assert run.summary["peak_bytes"]["nvme"] >= 4 * 64 * MIB
    # docs/memory.md states both overheads.
    assert peak <= (48 + 64 + 32 + 512) * MIB
    growth = run.summary["peak_resident_bytes"] - empty.summary["peak_resident_bytes"]
    assert growth <= (48 + 64 + 32) * MIB


@pytest.mark.long
@pytest.mark.parametrize(
    "update",
    [{}, {"train.precision": "bf16", "optimizer.state": "int8", "optimizer.clip_norm": 0}],
    ids=["plain", "compact-unclipped"],
)
def test_nothing_grows_over_two_thousand_steps(sluice, update):
    settings = sluice.with_output(
        sluice.records(random_records([5, 9, 3, 12, 7] * 9, VOCABULARY))
        | {"model.path": sluice.bare_model(LLAMA | {"num_hidden_layers": 1})}
        | {"data.shuffle": True, "data.eval": 0.1, "train.eval_every": 50, "train.steps": 2200}
        | {"train.global_batch": 3, "train.micro_batch": 1, "train.sweep": 2}
        | {"memory.weights": "host", "memory.gradients": "host", "memory.optimizer": "nvme"}
        | {"memory.activations": "host", "memory.nvme_paths": sluice.folder / "swap"}
        | {"checkpoint.at_end": False}  # or a save of the best step could be under way at a sample
        | update
    )

    def usage(process):
        root = Path(f"/proc/{process.pid}")
        anonymous = (root / "status").read_text().split("RssAnon:")[1].split()[0]
        links = list((root / "fd").iterdir())
        swap = [link.stat().st_blocks for link in links if "/swap/" in str(link.readlink())]
        return int(anonymous) * 1024, len(links), swap

    samples = {}
    with sluice.start(settings) as process:
        # A small pipe keeps the program from running far ahead of this loop.
        fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
        for line in process.stdout:
            if line.startswith(("step   50/", "step 2050/")):
                samples[line[:9]] = usage(process)
    assert process.returncode == 0
    (early_bytes, *early), (late_bytes, *late) = samples.values()
    assert late == early
    assert early[1]
    assert late_bytes - early_bytes < MIB
