"""PEFT as the oracle for LoRA."""

import peft
import torch

import oracle


def with_adapter(base, adapter, **options):
    return peft.PeftModel.from_pretrained(oracle.load_model(base), adapter, **options)


def untrained(sluice, settings):
    """PEFT's model, with the adapters that a run begins with."""
    start = sluice.train(settings | {"optimizer.lr": 0, "train.steps": 1})
    return with_adapter(settings["model.path"], start.output / "model", is_trainable=True)


def assert_matches(run, trained):
    oracle.assert_same_steps(run, trained)
    expected = peft.get_peft_model_state_dict(trained.model)
    saved = {name: it for name, it in run.weights.items() if not name.endswith(".default")}
    torch.testing.assert_close(saved, expected, rtol=0, atol=2e-5)
