"""Runs Sluice and its peers one after the other on this machine's GPU, and compares them.

It leaves results.json and each program's log in the output folder.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from runners import CHECKOUT, Result, RunError, Runner
from workloads import GENERATIONS, WORKLOADS, Peer, Rollouts, Saving, Workload

GIB = 2**30
ADAM = "cpu-adam"
GRPO = "grpo"
ATTENTION = "attention"
SAVES = {"save": Saving(), "save-no-room": Saving(host_budget="256MiB")}

# By trainer, each as soon as it is known.
Results = Iterator[tuple[str, Result]]


def attempt(run: Callable[[], Result]) -> Result:
    try:
        return run()
    except RunError as error:
        return {"failed": str(error)}


def compare_training(runner: Runner, workload: Workload, with_peers: bool) -> Results:
    name, config = workload.name, CHECKOUT / f"configs/bench/{workload.config}.json"
    data = [f"data.train={runner.chats(workload.vocabulary)}"] if workload.on_chats else []
    ours = attempt(partial(runner.sluice, name, config, *data))
    yield "Sluice", ours
    for peer in workload.peers if with_peers and "failed" not in ours else ():
        theirs = attempt(partial(runner.peer, name, peer))
        if "failed" not in theirs:
            theirs["ratio"] = ours["tokens_per_second"] / theirs["tokens_per_second"]
            theirs["mfu"] = ours["mfu"] / theirs["ratio"]
        yield peer.name, theirs


def compare_two(
    run_ours: Callable[[], Result], peer: str | None, run_theirs: Callable[[Result], Result]
) -> Results:
    ours = attempt(run_ours)
    yield "Sluice", ours
    if peer and "failed" not in ours:
        theirs = attempt(partial(run_theirs, ours))
        if "failed" not in theirs:
            rate = next(key for key in ours if key.endswith("_per_second"))
            theirs["ratio"] = ours[rate] / theirs[rate]
        yield peer, theirs


def results_of(runner: Runner, name: str, with_peers: bool) -> Results:
    if name == ADAM:
        return compare_two(runner.adam, "DeepSpeed" if with_peers else None, runner.peer_adam)
    if name in GENERATIONS:
        task, peer = GENERATIONS[name], "transformers" if with_peers else None
        return compare_two(
            lambda: runner.generate(task), peer, lambda _: runner.peer_generate(task)
        )
    if name == GRPO:
        return iter([("Sluice", attempt(partial(runner.grpo, Rollouts())))])
    if name == ATTENTION:
        return iter([("Sluice", attempt(runner.attention))])
    if name in SAVES:
        return iter([("Sluice", attempt(partial(runner.save, name, SAVES[name])))])
    workload = next(each for each in WORKLOADS if each.name == name)
    return compare_training(runner, workload, with_peers)


def uses_deepspeed(name: str) -> bool:
    peers = [peer for workload in WORKLOADS if workload.name == name for peer in workload.peers]
    return name == ADAM or any(
        isinstance(peer, Peer) and peer.arguments[0] == "deepspeed" for peer in peers
    )


def describe(result: Result) -> str:
    if "failed" in result:
        return f"failed: {result['failed']}"
    if "flops_per_second" in result:
        rates = result["flops_per_second"].items()
        return "; ".join(f"{backend}: {rate / 1e12:.0f} TFLOP/s" for backend, rate in rates)
    if "lost_seconds" in result:
        rate, disk = result["bytes_per_second"] / 1e9, result["disk_bytes_per_second"] / 1e9
        return (
            f"{result['lost_seconds']:7.2f} s lost  {rate:.2f} GB/s, and the disk alone {disk:.2f}"
        )
    if "parameters_per_second" in result:
        text = f"{result['parameters_per_second'] / 1e9:7.2f} G parameters/s"
    elif "mfu" not in result:
        text = f"{result['tokens_per_second']:7,.0f} tokens/s"
    else:
        gpu, host = result["gpu_bytes"] / GIB, result["host_bytes"] / GIB
        text = (
            f"{result['tokens_per_second']:7,.0f} tokens/s  MFU {result['mfu']:5.1%}"
            f"  GPU {gpu:4.1f} GiB  host {host:5.1f} GiB  start {result['start_seconds']:5.1f} s"
        )
    if "seconds" in result and "mfu" in result:
        text += f"  step {result['seconds']:.2f} s"
    if result.get("max_expert_load"):
        text += f"  busiest expert {result['max_expert_load']:.1f}x"
    return text + (f"  Sluice: {result['ratio']:.2f}x" if "ratio" in result else "")


def compare(runner: Runner, names: list[str], with_peers: bool) -> bool:
    """Whether Sluice finished every workload. A peer's failure is a result like any other."""
    report: Result = {"rates": runner.rates(), "workloads": {}}
    print("Host:", ", ".join(f"{key} {rate:.3g}/s" for key, rate in report["rates"].items()))
    if with_peers and any(map(uses_deepspeed, names)):
        compiled = attempt(partial(runner.peers_script, "compile", "compile"))
        if "failed" in compiled:  # its workloads may not need the operator that failed
            print("Compiling DeepSpeed's operators", describe(compiled))
    for name in names:
        for trainer, result in results_of(runner, name, with_peers):
            print(f"{name:20}{trainer:13}{describe(result)}", flush=True)
            report["workloads"].setdefault(name, {})[trainer] = result
            (runner.folder / "results.json").write_text(json.dumps(report, indent=2) + "\n")
    return not any("failed" in results["Sluice"] for results in report["workloads"].values())


def main() -> int:
    names = [*(workload.name for workload in WORKLOADS), *SAVES, ATTENTION, ADAM]
    names += [*GENERATIONS, GRPO]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(names)}; all by default")
    parser.add_argument("--output", type=Path, default=Path("runs/bench"), help="a new folder")
    parser.add_argument("--nvme", type=Path, help="a folder to swap to; by default, the output")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--timeout", type=float, default=900, help="seconds, for one program")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(names):
        parser.error(f"no workload is called {min(unknown)}; expected one of {', '.join(names)}")
    if args.output.exists():
        parser.error(f"{args.output} exists. Remove it, or name another --output")

    args.output.mkdir(parents=True)
    programs = Path(os.environ.get("SLUICE_BINARY", CHECKOUT / "build/bin/sluice")).parent
    with tempfile.TemporaryDirectory(dir=args.nvme or args.output) as nvme:
        runner = Runner(programs, args.output.resolve(), Path(nvme).resolve(), args.timeout)
        try:
            return 0 if compare(runner, args.workloads or names, not args.no_peers) else 1
        except RunError as error:
            print(f"error: {error} in {args.output}", file=sys.stderr)
            return 1


if __name__ == "__main__":
    sys.exit(main())
