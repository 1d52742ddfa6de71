"""Records that share a row, beside transformers on each record alone."""

import copy

import pytest
import torch

import oracle
from oracle import FAMILIES, LLAMA, VOCABULARY
from sluice._language import packing
from sluice._language.kernels import Kernels
from tiny_models import tiny_config

LENGTHS = [13, 1, 2, 9]  # some are longer than any window, and some shorter than a convolution


@pytest.mark.parametrize("kind", sorted(packing.TYPES))
def test_logits_and_gradients_are_those_of_each_record_alone(kind):
    torch.manual_seed(0)
    config = (FAMILIES | {"llama": LLAMA}).get(kind) or tiny_config(kind).to_dict()
    if kind == "phi3":  # LongRoPE is never packed
        config = config | {"rope_parameters": None}
    model = oracle.new_model(config)
    model.set_experts_implementation("eager")
    plain = copy.deepcopy(model)
    tokens = torch.randint(4, VOCABULARY, (sum(LENGTHS),))

    with Kernels(model, torch.device("cpu"), torch.float32).in_force(packed=True):
        logits = model(**packing.inputs(tokens, LENGTHS), use_cache=False).logits
    alone = [plain(input_ids=it[None], use_cache=False).logits for it in tokens.split(LENGTHS)]
    expected = torch.cat(alone, 1)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)

    gradients = [
        torch.autograd.grad(result.square().mean(), list(it.parameters()), allow_unused=True)
        for result, it in ((logits, model), (expected, plain))
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)
