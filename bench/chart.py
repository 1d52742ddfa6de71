"""Draws the manual's charts from what compare.py and rounding_curves.py wrote."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

from runners import Result, read_json
from workloads import WORKLOADS

OURS, THEIRS = "#1f6feb", "#a8b1bb"


def speed(workloads: Result) -> Figure:
    rows = [
        (workload.title, {name: run for name, run in runs.items() if "failed" not in run})
        for workload in WORKLOADS
        if len(runs := workloads.get(workload.name, {})) > 1
    ]
    heights = [len(runs) for _, runs in rows]
    figure, panels = plt.subplots(
        len(rows), figsize=(7, 0.42 * sum(heights)), height_ratios=heights, squeeze=False
    )
    for panel, (title, runs) in zip(panels.flat, rows, strict=True):
        rates = [run["tokens_per_second"] for run in runs.values()]
        bars = panel.barh(list(runs), rates, color=[OURS] + [THEIRS] * (len(runs) - 1))
        panel.bar_label(bars, [f"{rate:,.0f} tokens/s" for rate in rates], padding=4)
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold", pad=3)
        panel.set(xlim=(0, 1.25 * max(rates)), xticks=[], frame_on=False)
        panel.tick_params(left=False)
        panel.invert_yaxis()
    return figure


def curves(by_name: Result) -> Figure:
    """The curves nearly coincide, so a second panel shows their gaps to the first."""
    figure, (losses, gaps) = plt.subplots(1, 2, figsize=(8, 2.8))
    reference_name, reference = next(iter(by_name.items()))
    for name, curve in by_name.items():
        steps, values = zip(*curve, strict=True)
        losses.plot(steps, values, label=name)
        gaps.plot(
            steps, [ours - theirs for ours, (_, theirs) in zip(values, reference, strict=True)]
        )
    for panel, title in ((losses, "Held-out loss"), (gaps, f"Its gap to {reference_name}")):
        panel.set_title(title, loc="left", fontsize=9, fontweight="bold")
        panel.set_xlabel("Step")
        panel.spines[["top", "right"]].set_visible(False)
    losses.legend(frameon=False)
    return figure


def main() -> None:
    charts = {"speed": speed, "curves": curves}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("results", type=Path, nargs="+", help="a later file's entries win")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    entries: Result = {}
    for results in map(read_json, args.results):
        entries |= results.get("workloads", results)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "sluice", "font.size": 9})
    figure = charts[args.chart](entries)
    figure.tight_layout()
    timeless = {"Date": None, "Creator": None} if args.output.suffix == ".svg" else {}
    figure.savefig(args.output, metadata=timeless)


if __name__ == "__main__":
    main()
