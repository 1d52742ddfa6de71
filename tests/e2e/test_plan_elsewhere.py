"""`sluice plan --gpu`, and what a run that does not fit is offered."""

import json
import re

import pytest

from harness import CHECKOUT

LLAMA = f"model.path={CHECKOUT}/configs/models/llama-8b.json"


def test_what_is_offered_fits_at_the_speed_that_is_said(sluice):
    command = ["plan", LLAMA, "--gpu", "RTX-4090"]
    said = sluice.tool(*command, status=2)
    for assumed in ("one rtx4090", "of host memory", "TFLOP/s", "32 full rows of 2,048"):
        assert assumed in said
    remedies = said.split("Any one of these fits:\n")[1].splitlines()
    offers = [re.fullmatch(r" +(.*) \(.*about (\S+) tokens/s\)", line) for line in remedies]
    assert [it[1] for it in offers[:2]] == ["lora={}", "lora={} model.quantize=nf4"]
    assert not any("device_budget" in line for line in remedies)
    assert offers[-1] is None  # more hardware comes last
    for offer in filter(None, offers):
        assert f"({offer[2]} tokens/s" in sluice.tool(*command, *offer[1].split())


@pytest.mark.long
def test_a_plan_follows_its_card(sluice):
    plans = {
        gpu: json.loads(sluice.tool("plan", LLAMA, "lora={}", "--json", "--gpu", gpu))
        for gpu in ("h100", "a100-80gb", "a100-40gb", "rtx3090")
    }
    rates = [it["predicted_tokens_per_second"] for it in plans.values()]
    assert rates == sorted(rates, reverse=True)
    assert 20 * 2**30 < plans["rtx3090"]["budget_bytes"]["device"] < 24 * 2**30
    assert "expected one of h100" in sluice.tool("plan", LLAMA, "--gpu", "v100", status=2)
    assert "does not have" in sluice.tool(
        "plan", LLAMA, "train.precision=fp8", "--gpu", "a10", status=2
    )


@pytest.mark.long
def test_a_plan_fetches_no_data_and_counts_frozen_weights_in_the_export(sluice, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = [LLAMA, "model.freeze=layers", "data.train=hf:a/b", f"data.cache={sluice.folder}"]
    plan = json.loads(sluice.tool("plan", *settings, "--json", "--gpu", "h200"))
    assert "--read-data" in plan["assumptions"][-1]
    assert plan["export_bytes"] == 2 * plan["parameters"]
