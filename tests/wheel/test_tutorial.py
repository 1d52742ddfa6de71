"""The commands of docs/tutorial.md, in order, and what the page says of their results.

They run from the wheel that SLUICE_WHEEL names, if there is one.
"""

import os
import re
import sys
from pathlib import Path

import pytest

import harness
from harness import CHECKOUT, Run

PAGE = (CHECKOUT / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```sh\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
# The lines of output that the text relies on, none of which turns on a run's last digits.
SHOWN = [
    "used: export.which=best",
    "  weights: device",
    "66.7% of each step",
    r'trained  "<call>open(1)<|im_end|>"',
    "evaluation(s) were no better than step",
    "Wrote comparison.html",
    "Shut gate 12. -> <call>",
]


@pytest.fixture
def private_mlflow(monkeypatch):
    """Keeps the client from its maker's hosts, and from the user's server."""
    for name in [it for it in os.environ if it.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def follow_the_page(sluice):
    """Returns the folder that the commands ran in, and all that they printed."""
    folder = sluice.folder / "empty"
    folder.mkdir()
    path = os.pathsep.join(
        map(str, [harness.PROGRAM.parent, Path(sys.executable).parent, os.defpath])
    )
    # Tokens go to a cache of the test's own, and the model stays in the user's.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    environment = {
        "PATH": path,
        "HF_HOME": os.environ.get("HF_HOME", str(cache / "huggingface")),
        "XDG_CACHE_HOME": str(sluice.folder),
        "CUDA_VISIBLE_DEVICES": "",
    }
    log = sluice.folder / "printed.txt"
    for block in BLOCKS:
        script = f"cd {folder}; exec >>{log} 2>&1\n{block}"
        done = sluice.call(["bash", "-ec", script], environment, timeout=900)
        assert done.returncode == 0, block + log.read_text()
    return folder, log.read_text()


@pytest.mark.long
@pytest.mark.cold
@pytest.mark.smollm
@pytest.mark.usefixtures("private_mlflow")
def test_the_tutorial_works_as_written(sluice, request):
    from mlflow import MlflowClient

    if "SLUICE_WHEEL" in os.environ:
        request.getfixturevalue("packages")
    folder, printed = follow_the_page(sluice)
    for line in SHOWN:
        assert line in PAGE
        assert line in printed
    assert len(re.findall(r"\. -> .+<\|im_end\|>$", printed, re.MULTILINE)) == 2

    sft, dpo = (Run(folder / "runs" / name, done=None) for name in ("sft", "dpo"))
    first, best = sft.events("eval")[0], min(sft.events("eval"), key=lambda it: it["loss"])
    assert sft.summary["out_of_patience"]
    assert sft.summary["exported_step"] == best["step"] == sft.summary["step"] - 10
    for source in ("orders.jsonl", "chatter.jsonl"):
        assert best["source_loss"][source] < first["source_loss"][source] / 10
    assert f"step-{best['step']} on 9 rows" in printed
    evaluated = re.search(r"^loss (\S+),", printed, re.MULTILINE)
    assert float(evaluated[1]) == pytest.approx(best["loss"], abs=1e-4)

    before, after = dpo.events("eval")
    assert before["margin"] == pytest.approx(0, abs=1e-4)
    assert after["margin"] > 0.05
    assert sft.summary["exported_as"] == dpo.summary["exported_as"] == "adapters"

    report = (folder / "comparison.html").read_text()
    assert all(word in report for word in ("sft", "dpo", "lora.start_from", "<svg"))

    client = MlflowClient(f"sqlite:///{folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("sluice").experiment_id])
    tracked = {it.info.run_name: it.data.metrics["eval/loss"] for it in runs}
    last = {"sft": sft.events("eval")[-1]["loss"], "dpo": after["loss"]}
    assert tracked == pytest.approx(last, rel=1e-5)
