"""PEFT as the oracle for LoRA."""

import peft
import torch

import oracle


def with_adapter(base, adapter, **options):
    return peft.PeftModel.from_pretrained(oracle.load_model(base), adapter, **options)


def made_by_peft(base, folder, seed=1, **options):
    """An adapter that PEFT has made and saved, with every trained tensor moved."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", **({"r": 4, "lora_alpha": 6} | options))
    model = peft.get_peft_model(oracle.load_model(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def untrained(sluice, settings):
    """PEFT's model, with the adapters that a run begins with."""
    start = sluice.train(settings | {"optimizer.lr": 0, "train.steps": 1})
    return with_adapter(settings["model.path"], start.output / "model", is_trainable=True)


def assert_matches(run, trained):
    oracle.assert_same_steps(run, trained)
    expected = peft.get_peft_model_state_dict(trained.model)
    saved = {name: it for name, it in run.weights.items() if not name.endswith(".default")}
    torch.testing.assert_close(saved, expected, rtol=0, atol=2e-5)


def assert_trains_and_merges(sluice, settings, records, placement):
    """The run, its adapter as PEFT loads it, and its merged export are all PEFT's."""
    trained = oracle.train_model(untrained(sluice, settings), records, settings)
    run = sluice.train(settings | placement)
    assert_matches(run, trained)
    loaded = with_adapter(settings["model.path"], run.output / "model")
    oracle.assert_same_loss(loaded, trained.model, records[:4])

    sluice.tool("export", run.output, "merged", "--merge-lora")
    oracle.assert_same_loss(oracle.load_model(sluice.folder / "merged"), loaded, records[:4])
