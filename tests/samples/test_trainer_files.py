"""Files of axolotl, LLaMA-Factory and TRL, from the folder that SLUICE_SAMPLES names."""

import os
import re
from pathlib import Path

import pytest
import yaml

SAMPLES = Path(os.environ.get("SLUICE_SAMPLES", "")) / "trainers"
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("SLUICE_SAMPLES" not in os.environ, reason="no SLUICE_SAMPLES"),
]

# The rows in a step on two ranks, the learning rate and LoRA's rank, as each file reads.
EXPECTED = {
    "axolotl_chat_lora.yml": (16, 2e-4, 32),
    "axolotl_dpo.yml": (16, 2e-4, 32),
    "axolotl_full.yaml": (16, 2e-5, None),
    "axolotl_qlora.yaml": (4, 2e-4, 16),
    "llamafactory_dpo.yaml": (16, 5e-6, 8),
    "llamafactory_full.yaml": (4, 1e-5, None),
    "llamafactory_lora.yaml": (16, 1e-4, 8),
    "trl_sft.yaml": (16, 1e-4, None),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_it_converts_with_a_verdict_on_every_key(sluice, name):
    output = sluice.folder / "run.yaml"
    table = sluice.tool("convert", SAMPLES / name, "--ranks", 2, "--output", output)
    config = yaml.safe_load(output.read_text())
    rank = config.get("lora", {}).get("rank")
    assert (config["train"]["global_batch"], config["optimizer"]["lr"], rank) == EXPECTED[name]
    judged = set(re.findall(r"^  (\w+)", table, re.MULTILINE))
    assert judged >= set(yaml.safe_load((SAMPLES / name).read_text()))
