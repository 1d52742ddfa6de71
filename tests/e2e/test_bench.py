"""The benchmark's own machinery. Its figures are no test's business."""

import json
import re
import sys

import pytest

from harness import CHECKOUT, PROGRAM, Run
from oracle import LLAMA
from runners import RunError, Runner, read_json
from workloads import WORKLOADS, Generation, Rollouts, Saving


@pytest.fixture
def runner(sluice, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sluice.folder / "cache"))
    return Runner(PROGRAM.parent, sluice.folder, sluice.folder, timeout=120)


@pytest.mark.long_except("llama-3b", "qwen-7b-fp8")
@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_every_workload_has_a_plan_on_one_h100(sluice, workload):
    config = CHECKOUT / f"configs/bench/{workload.config}.json"
    host_gib = 116  # what a run takes by default of a machine with 125 GiB
    budgets = [f"memory.host_budget={host_gib}GiB"]
    if "device_budget" in config.read_text():
        device_gib = int(re.search(r'"device_budget": "(\d+)GiB"', config.read_text())[1])
    else:
        device_gib = 77
        budgets.append(f"memory.device_budget={device_gib}GiB")
    (sluice.folder / "configs").symlink_to(CHECKOUT / "configs")
    plan = json.loads(sluice.tool("plan", config, *budgets, "--json"))
    assert plan["predicted_bytes"]["device"] <= device_gib * 2**30 <= 77 * 2**30
    assert plan["predicted_bytes"]["host"] <= host_gib * 2**30


def test_the_rate_leaves_out_the_warm_up(sluice, runner):
    config = {
        "model": {"path": str(sluice.bare_model(LLAMA))},
        "data": {"train": "random", "sequence_length": 16},
        "train": {"steps": 3, "global_batch": 4, "device": "cpu"},
    }
    result = runner.sluice("tiny", sluice.bare_model(config, "tiny.json"))
    first, second, third = result["step_seconds"]
    assert result["tokens_per_second"] == pytest.approx(4 * 16 / third)
    assert result["start_seconds"] > first + second


@pytest.mark.long
def test_generation_counts_the_new_tokens_alone(sluice, runner):
    task = Generation(str(sluice.bare_model(LLAMA)), prompts=70, prompt_tokens=3, new_tokens=15)
    assert runner.generate(task)["tokens"] == 70 * 15


@pytest.mark.long
def test_the_grpo_workload_trains_on_every_completion_whole(sluice, runner):
    config = json.loads((CHECKOUT / Rollouts().config).read_text().partition("\n")[2])
    config["model"]["path"] = str(sluice.bare_model(LLAMA | {"vocab_size": 256}))
    config["objective"]["max_new_tokens"] = 5
    config["train"] |= {"global_batch": 16, "device": "cpu"}
    assert runner.grpo(Rollouts(str(sluice.bare_model(config, "tiny.json")), 4, 7))["seconds"] > 0
    run = Run(sluice.folder / "grpo", None)
    assert (set(run.series("trained_tokens")), set(run.series("flat_groups"))) == ({16 * 5}, {0})


@pytest.mark.long
def test_the_save_workload_measures_one_checkpoint_and_removes_it(sluice, runner):
    config = {"model": {"path": str(sluice.bare_model(LLAMA))}, "checkpoint": {"at_end": False}}
    config |= {"data": {"train": "random", "sequence_length": 16}, "train": {"device": "cpu"}}
    result = runner.save("tiny", Saving(str(sluice.bare_model(config, "tiny.json")), 5))
    assert result["bytes"] > 12 * read_json(sluice.folder / "tiny/summary.json")["parameters"]
    assert result["disk_bytes_per_second"] > 0
    assert not list(sluice.folder.glob("tiny/checkpoints/*"))


def test_doctor_saves_rates_that_the_planner_uses(sluice, runner):
    rates = runner.rates()
    assert {"gemm_flops", "update_per_node", "disk_read_bytes"} <= rates.keys()
    plan = sluice.plan({"model.path": sluice.bare_model(LLAMA), "data.train": "random"})
    assert plan["rates"].items() >= rates.items()


def test_a_program_that_hangs_is_ended_with_its_workers(sluice):
    runner = Runner(PROGRAM.parent, sluice.folder, sluice.folder, timeout=0.5)
    hang = "import os, time; os.fork(); time.sleep(600)"
    with pytest.raises(RunError, match=r"status -9 .*hang\.log"):
        runner.call("hang", [sys.executable, "-c", hang])


def test_a_program_that_dies_leaves_no_worker_to_wait_for(sluice):
    runner = Runner(PROGRAM.parent, sluice.folder, sluice.folder, timeout=600)
    die = "import os, time\nif os.fork(): os._exit(3)\ntime.sleep(20); print('still here')"
    with pytest.raises(RunError, match="status 3"):
        runner.call("die", [sys.executable, "-c", die])
    assert (sluice.folder / "die.log").read_text() == ""


# With a second sweep this needs 100 GiB more, for its stored gradients.
YI = {"model.path": CHECKOUT / "configs/models/yi-34b.json", "data.train": "random"}
YI |= {"optimizer.state": "int8", "optimizer.clip_norm": 0, "data.sequence_length": 1024}
YI |= {"train.device": "cuda", "memory.device_budget": "77GiB"}


@pytest.mark.long
def test_a_refusal_gives_the_least_shortfall(sluice):
    done = sluice.call(sluice.command("plan", YI | {"memory.host_budget": "118GiB"}))
    assert float(re.search(r"(\S+) GiB short", done.stderr)[1]) < 20


def test_a_sweep_is_cut_into_smaller_micro_batches_before_it_is_refused(sluice):
    settings = YI | {"train.global_batch": 16, "memory.host_budget": "112GiB"}
    whole = sluice.call(sluice.command("plan", settings | {"train.micro_batch": 16}))
    assert "does not fit" in whole.stderr
    assert sluice.plan(settings)["plan"]["sweeps"] == 1
