"""Other projects' DeepSpeed and Ratel configs, from the folder that SLUICE_SAMPLES names."""

import json
import math
import os
import re
from pathlib import Path

import pytest

from oracle import LLAMA

SAMPLES = Path(os.environ.get("SLUICE_SAMPLES", "")) / "deepspeed"
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("SLUICE_SAMPLES" not in os.environ, reason="no SLUICE_SAMPLES"),
]

# Precision, rows in a step, and the tiers of the weights and the optimizer, as each file reads.
EXPECTED = {
    "accelerate_tests_zero3": ("fp32", 32, "host", "host"),
    "axolotl_zero1": ("fp32", 32, "device", "device"),
    "axolotl_zero3_bf16_cpuoffload_all": ("bf16", 32, "host", "host"),
    "deepspeed_tests_gpt2_zero2_offload": ("fp16", 8, "device", "host"),
    "dsexamples_bf16_full": ("bf16", 4, "device", "device"),
    "dsexamples_nvme_aio": ("fp32", 1, "nvme", "device"),
    "fastchat_s2": ("fp32", 32, "device", "host"),
    "llamafactory_z3_offload": ("fp32", 32, "host", "host"),
    "lohan_config": ("fp32", 32, "nvme", "nvme"),
    "qwen_zero3": ("fp32", 32, "device", "device"),
    "stanford_alpaca_offload_opt_param": ("fp32", 32, "host", "host"),
    "xtuner_zero3_offload": ("fp32", 32, "host", "host"),
}


def dotted_keys(block, prefix=""):
    for name, value in block.items():
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{name}.")
        else:
            yield prefix + name


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_it_trains_with_a_verdict_on_every_key(sluice, path):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random", "deepspeed": path}
    # The files name their authors' disks.
    settings |= {"memory.nvme_paths": sluice.folder / "swap"}
    run = sluice.train(settings | {"data.sequence_length": 8, "train.steps": 3})
    assert run.series("loss") == pytest.approx([math.log(LLAMA["vocab_size"])] * 3, rel=0.2)

    verdicts = dict(re.findall(r"^  (\S+) = .*?  +([a-z ]+): \S", run.done.stdout, re.MULTILINE))
    assert list(verdicts) == list(dotted_keys(json.loads(path.read_text())))
    assert "unknown" not in verdicts.values()
    if path.stem in EXPECTED:
        plan = run.summary["plan"]
        rows = run.series("tokens")[0] // 8
        assert (plan["precision"], rows, plan["weights"], plan["optimizer"]) == EXPECTED[path.stem]
