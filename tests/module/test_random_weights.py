"""The weights that a bare config gets on transformers' layers."""

import pytest
import torch

import oracle
from oracle import LLAMA
from sluice._pretrained import DRAWN_AT_ONCE, Weights


def test_a_large_tensor_is_normal_throughout_and_does_not_depend_on_the_threads():
    rows = 5 * DRAWN_AT_ONCE // (2 * LLAMA["hidden_size"])
    weights = Weights(
        lambda: oracle.new_model(LLAMA | {"vocab_size": rows, "pad_token_id": 7}), None
    )
    name = "model.embed_tokens.weight"
    drawn = weights.read(name, seed=1)
    for part in drawn.chunk(5):
        assert part.std() == pytest.approx(LLAMA["initializer_range"], rel=0.01)
    assert not drawn[7].any()
    assert len(drawn[:, 0].unique()) > 0.99 * rows  # no piece repeats another
    assert not torch.equal(weights.read(name, seed=2), drawn)
    torch.set_num_threads(3)
    try:
        assert torch.equal(weights.read(name, seed=1), drawn)
    finally:
        torch.set_num_threads(1)
