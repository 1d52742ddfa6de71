"""train.precision=fp8 on the CPU, which rounds as a GPU does."""

import pytest
import torch

import oracle
from harness import OFFLOADED, assert_same_bits, random_records, saved_state
from oracle import FAMILIES, GPT2, RECIPE, TEXT_FAMILIES, VOCABULARY

SIZES = {"hidden_size": 48, "intermediate_size": 80, "head_dim": 8}
MODELS = {
    "gpt2": GPT2 | {"n_embd": 48, "n_head": 3},
    "qwen2": FAMILIES["qwen2"]
    | {"hidden_size": 48, "intermediate_size": 80, "max_position_embeddings": 4100},
} | {
    family: oracle.resized(FAMILIES[family], **SIZES, **oracle.NO_PADDING)
    for family in [*TEXT_FAMILIES, "gemma3", "mistral3"]
}
RECORDS = random_records([31, 7, 19, 44, 12, 5] * 4, VOCABULARY)
TWO_TILES = random_records([1100], VOCABULARY)


@pytest.mark.long_except("gpt2-*")
@pytest.mark.parametrize(
    ("family", "records", "changes"),
    [
        ("gpt2", RECORDS, {}),
        ("qwen2", RECORDS, {}),
        ("qwen2", TWO_TILES, {"data.sequence_length": 4100}),
    ],
)
def test_each_gradient_is_autograds_within_the_rounding(sluice, family, records, changes):
    """fp8_test.cc checks the products exactly. Here a last bit of bf16 may move a code."""
    folder = oracle.save_model(MODELS[family], sluice.folder / "model", torch.bfloat16)
    settings = {"model.path": folder, "train.precision": "fp8"} | sluice.records(records) | changes
    run = sluice.train(settings | {"optimizer.betas": [0, 0], "optimizer.clip_norm": 0})
    assert run.summary["plan"]["precision"] == "fp8"
    gradients = saved_state(run.output / "checkpoints/step-1")

    model = oracle.load_model(folder)
    oracle.loss_of(model, records).backward()
    pairs = {
        name: (gradients[name, "first_moment"], it.grad) for name, it in model.named_parameters()
    }
    # A key's bias has a gradient that all but cancels, so the vectors are taken together.
    vectors = [pairs.pop(name) for name in list(pairs) if pairs[name][1].ndim == 1]
    pairs["vectors"] = tuple(map(torch.cat, zip(*vectors, strict=True)))
    for name, (ours, exact) in pairs.items():
        # A gradient's factors are rounded by about 7% on each of up to 12 GEMMs: 24% in all.
        assert (ours - exact).norm() < exact.norm() / 3, name


def rounded(tensor, dtype):
    scale = torch.finfo(dtype).max / 2 / tensor.abs().max()
    return (tensor * scale).to(dtype).float() / scale


class Fp8Product(torch.autograd.Function):
    """A linear layer whose factors are rounded as docs/precision.md says."""

    @staticmethod
    def forward(context, inputs, weight):
        inputs, weight = (rounded(it, torch.float8_e4m3fn) for it in (inputs, weight))
        context.save_for_backward(inputs, weight)
        return inputs @ weight.T

    @staticmethod
    def backward(context, gradient):
        inputs, weight = context.saved_tensors
        gradient = rounded(gradient, torch.float8_e5m2)
        return gradient @ weight, gradient.flatten(0, -2).T @ inputs.flatten(0, -2)


@pytest.mark.long_except("olmo2")
@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_each_familys_gradients_are_as_exact_as_fp8_allows(sluice, family):
    """Norms after a sublayer magnify the rounding, so PyTorch measures it for each tensor."""
    folder = oracle.save_model(MODELS[family], sluice.folder / "model", torch.bfloat16)
    settings = {"model.path": folder, "train.precision": "fp8"} | sluice.records(RECORDS)
    run = sluice.train(settings | {"optimizer.betas": [0, 0], "optimizer.clip_norm": 0})
    gradients = saved_state(run.output / "checkpoints/step-1")

    exact, in_fp8 = oracle.load_model(folder), oracle.load_model(folder)
    for module in in_fp8.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = lambda inputs, it=module: Fp8Product.apply(inputs, it.weight)
    for model in (exact, in_fp8):
        oracle.loss_of(model, RECORDS).backward()

    # A vector's error is too few numbers to compare, so the vectors are taken together.
    groups = [[name] for name, it in exact.named_parameters() if it.ndim > 1]
    groups.append([name for name, it in exact.named_parameters() if it.ndim == 1])
    for names in groups:
        ours = torch.cat([gradients[name, "first_moment"] for name in names])
        theirs, truth = (
            torch.cat([model.get_parameter(name).grad for name in names])
            for model in (in_fp8, exact)
        )
        assert (ours - truth).norm() < 1.5 * (theirs - truth).norm() < truth.norm(), names


def test_scales_follow_weights_that_grow(sluice):
    """A resumed run has no scale from an earlier step, so an unbroken one must use none either."""
    settings = {"model.path": sluice.bare_model(MODELS["qwen2"]), "train.precision": "fp8"}
    settings |= sluice.records(RECORDS[:8]) | {"train.global_batch": 4, "train.micro_batch": 1}
    settings |= {"train.sweep": 2, "optimizer.lr": 1, "optimizer.clip_norm": 0}
    broken = sluice.with_output(settings)
    sluice.train(broken | {"train.stop_after": 1})
    assert_same_bits(sluice.train(broken), sluice.train(settings))


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {}), ("qwen2", {}), ("qwen2", {"lora.rank": 3})]
)
def test_placement_recomputing_and_resuming_keep_the_bits(sluice, family, changes):
    settings = {"model.path": sluice.bare_model(MODELS[family]), "train.precision": "fp8"}
    settings |= sluice.records(RECORDS) | RECIPE | changes | {"model.dropout": 0.1}
    unbroken = sluice.train(settings, ranks=2)
    broken = sluice.with_output(settings)
    sluice.train(broken | {"memory.activations": "recompute", "train.stop_after": 3}, ranks=2)
    resumed = sluice.train(broken | OFFLOADED | {"memory.activations": "host"}, ranks=2, chaos=1)
    assert_same_bits(resumed, unbroken)
    in_bf16 = sluice.train(settings | {"train.precision": "bf16"}).series("loss")
    assert unbroken.series("loss") == pytest.approx(in_bf16, abs=5 / 64)
    assert unbroken.series("loss") != pytest.approx(in_bf16, abs=1e-3)


@pytest.mark.long
def test_swapped_codes_have_room_for_their_padding(sluice):
    """Transposed, 17 tokens take the room of 32."""
    wide = MODELS["qwen2"] | {"intermediate_size": 2048}
    settings = {"model.path": sluice.bare_model(wide), "train.precision": "fp8"}
    settings |= {"data.train": "random", "data.sequence_length": 17}
    settings |= {"train.steps": 2, "train.global_batch": 2, "train.micro_batch": 1}
    swapped = sluice.train(settings | {"memory.activations": "host"})
    assert_same_bits(swapped, sluice.train(settings))


@pytest.mark.long
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "gemma3", "mistral3"])
def test_each_family_follows_transformers_and_recomputes_the_same_bits(sluice, family):
    folder = oracle.save_model(MODELS[family], sluice.folder / "model")
    settings = {"model.path": folder, "train.precision": "fp8"} | sluice.records(RECORDS) | RECIPE
    run = sluice.train(settings)
    trained = oracle.train(folder, RECORDS, RECIPE)
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 64)
    moved = settings | OFFLOADED | {"memory.activations": "recompute"}
    assert_same_bits(sluice.train(moved, chaos=1), run)


@pytest.mark.long_except("qwen2-2")
@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_frozen_base_that_is_rounded_once_gives_the_bits_of_rounding_each_time(
    sluice, family, ranks
):
    assert_rounding_once_keeps_the_bits(sluice, MODELS[family], ranks, {})


def assert_rounding_once_keeps_the_bits(sluice, config, ranks, device):
    settings = {"model.path": sluice.bare_model(config | {"vocab_size": 256}), "lora.rank": 4}
    settings |= {"train.precision": "fp8", "model.tokenizer": "bytes", "train.deterministic": True}
    settings |= sluice.records(RECORDS) | RECIPE | device
    # Generation needs the weights in bf16.
    each_time = sluice.train(
        settings | {"samples.prompts": ["a"], "samples.max_new_tokens": 1}, ranks
    )
    assert_same_bits(sluice.train(settings, ranks), each_time)
    on_disk = {"memory.weights": "nvme", "memory.nvme_paths": sluice.folder / "swap"}
    settings = sluice.with_output(settings | on_disk)
    sluice.train(settings | {"train.stop_after": 1}, ranks, chaos=1)
    assert_same_bits(sluice.train(settings, ranks), each_time)
