"""`sluice train` on a tiny model of many of transformers' causal types, in one process."""

import json

import pytest
import torch

import oracle
import sluice
from harness import OFFLOADED, Run, random_records
from tiny_models import tiny_config

import transformers
TYPES = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
RECORDS = random_records([30, 2, 28, 9, 5, 31, 4, 19], oracle.VOCABULARY)
RECIPE = oracle.RECIPE | {"schedule.type": "constant", "schedule.warmup_steps": 0, "optimizer.eps": 1e-4}


def loss_of(model, records):
    """Each record by itself, and from the logits: some of these models' own losses do not shift."""
    total = count = 0
    for record in records:
        labels = torch.tensor(record.get("labels", record["input_ids"])[1:])
        logits = model(input_ids=torch.tensor([record["input_ids"]]), use_cache=False).logits[0, :-1]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += (labels != -100).sum()
    return total / count


@pytest.mark.parametrize("kind", TYPES)
def test_a_model_matches_transformers(kind, tmp_path):
    try:
        config = tiny_config(kind).to_dict()
        with torch.device("meta"):
            assert oracle.new_model(config).num_parameters() < 2e7
        folder = oracle.save_model(config, tmp_path / "model")
        model = oracle.load_model(folder)
        trained = oracle.optimize(model, [RECORDS[:4], RECORDS[4:]], lambda it: loss_of(model, it), RECIPE)
    except Exception as problem:
        pytest.skip(f"{kind} {problem!r}"[:150])
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    settings = {"model.path": folder, "model.implementation": "transformers", "train.device": "cpu"}
    settings |= {"data.train": tmp_path / "records.jsonl", "data.cache": tmp_path / "cache"}
    settings |= {"data.shuffle": False, "data.pack": False, "data.sequence_length": 32}
    settings |= OFFLOADED | {"memory.activations": "recompute", "output": tmp_path / "run"}
    assert sluice.train(tmp_path / "run.json", settings | RECIPE | {"checkpoint.at_end": False})
    oracle.assert_matches(Run(tmp_path / "run", None), trained)
