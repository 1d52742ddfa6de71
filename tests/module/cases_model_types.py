"""`sluice train` on a tiny model of many of transformers' causal types, in one process."""

import json

import pytest
import torch

import oracle
import sluice
from harness import CHECKOUT, OFFLOADED, Run, random_records
from tiny_models import tiny_config

TYPES = """
    afmoe apertus arcee bamba bert bitnet bloom codegen cohere cohere2 deepseek_v2 deepseek_v3
    diffllama ernie4_5 ernie4_5_moe exaone4 falcon falcon_h1 falcon_mamba flex_olmo gemma gemma2
    gemma4_text glm4 glm4_moe_lite gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoe
    granitemoehybrid helium hunyuan_v1_dense jamba lfm2 llama4_text mamba mamba2 marian minimax_m2
    mixtral mpt nemotron nemotron_h olmo opt persimmon phi qwen3_5_moe_text qwen3_5_text qwen3_next
    recurrent_gemma rwkv seed_oss stablelm starcoder2 xglm
"""
# docs/models.md lists them. In transformers they let a token see later ones, or have several heads.
REFUSED = """
    big_bird cpmant doge megatron-bert prophetnet rembert roformer xlnet
"""
RECORDS = random_records([30, 2, 28, 9, 5, 31, 4, 19], oracle.VOCABULARY)
RECIPE = oracle.RECIPE | {
    "schedule.type": "constant",
    "schedule.warmup_steps": 0,
    "optimizer.eps": 1e-4,
}


def loss_of(model, records):
    """Each record by itself, and from the logits: some of these models' own losses do not shift."""
    total = count = 0
    for record in records:
        labels = torch.tensor(record.get("labels", record["input_ids"])[1:])
        logits = model(input_ids=torch.tensor([record["input_ids"]]), use_cache=False).logits[
            0, :-1
        ]
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += (labels != -100).sum()
    return total / count


def train(folder, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    (tmp_path / "records.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    settings = {"model.path": folder, "model.implementation": "transformers", "train.device": "cpu"}
    settings |= {"data.train": tmp_path / "records.jsonl", "data.cache": tmp_path / "cache"}
    settings |= {"data.shuffle": False, "data.pack": False, "data.sequence_length": 32}
    settings |= OFFLOADED | {"memory.activations": "recompute", "output": tmp_path / "run"}
    assert sluice.train(tmp_path / "run.json", settings | RECIPE | {"checkpoint.at_end": False})
    return Run(tmp_path / "run", None)


@pytest.mark.parametrize("kind", TYPES.split())
def test_a_model_matches_transformers(kind, tmp_path):
    config = tiny_config(kind).to_dict()
    folder = oracle.save_model(config, tmp_path / "model")
    model = oracle.load_model(folder)
    for name, parameter in oracle.new_model(config).named_parameters():  # loading thaws them all
        model.get_parameter(name).requires_grad_(parameter.requires_grad)
    trained = oracle.optimize(
        model, [RECORDS[:4], RECORDS[4:]], lambda it: loss_of(model, it), RECIPE
    )
    oracle.assert_matches(train(folder, tmp_path), trained)


@pytest.mark.parametrize("kind", REFUSED.split())
def test_a_model_that_would_train_wrongly_is_refused_by_name(kind, tmp_path):
    folder = oracle.save_model(tiny_config(kind).to_dict(), tmp_path / "model")
    with pytest.raises(sluice.InputError, match=f"cannot train this {kind} model"):
        train(folder, tmp_path)
    assert f"`{kind}`" in (CHECKOUT / "docs/models.md").read_text()
