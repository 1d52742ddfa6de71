"""sluice.shard() and transformers' layers on a GPU, beside plain PyTorch on the CPU.

scripts/gpu-test.sh runs these, and those with "shard" in their names also on several ranks.
"""

import contextlib
import copy
import importlib.metadata
import importlib.util
import inspect
import json
import os
import sys
from unittest import mock

import awkward
import pytest
import torch
from plain import PLACEMENTS, Plain, assert_steps_match, make_steps, one_by_one, settings
from torch import nn

import oracle
import sluice
from harness import OFFLOADED, Run, Sluice, assert_same_bits, completions, random_records
from oracle import FAMILIES, LLAMA, RECIPE, VOCABULARY
from sluice._language import packing
from sluice._language.kernels import Kernels
from tiny_models import tiny_config

GPU = "cuda"
CUDA = {"train.device": GPU}
FP32 = {"train.precision": "fp32"}
HAS_LIGER, HAS_FLA = (importlib.util.find_spec(it) is not None for it in ("liger_kernel", "fla"))

LENGTHS = [128, 3, 77, 20, 64, 2, 101, 9]
RAGGED_ROWS = random_records(LENGTHS * 2, VOCABULARY)
FULL_ROWS = random_records([128] * 12, VOCABULARY)
LONG = {"max_position_embeddings": 160}
# With heads that the fused kernels take.
WIDE = {"hidden_size": 192, "intermediate_size": 256}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
MODELS = {
    "llama": LLAMA | WIDE | {"tie_word_embeddings": True},
    "gemma3": FAMILIES["gemma3_text"] | {"hidden_size": 96, "head_dim": 32},
    "gpt2": FAMILIES["gpt2"] | {"n_embd": 128, "n_head": 2},
    "qwen3_5": tiny_config("qwen3_5_text", **LONG | DELTA).to_dict(),
    "qwen3_5_moe": tiny_config("qwen3_5_moe_text", **LONG | DELTA).to_dict(),
    "gemma4": tiny_config("gemma4_text", **LONG).to_dict(),
    "nemotron_h": tiny_config("nemotron_h", **LONG).to_dict(),
}


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    """To tune fla's kernels, Triton would compile each some ten times."""
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *given: prune(*given)[:1])


@contextlib.contextmanager
def without_fla():
    """Where it is installed, transformers would call it on the CPU too."""
    with contextlib.ExitStack() as stack:
        for name in [it for it in sys.modules if it.startswith("transformers.models.qwen3_5")]:
            for rule in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
                if function := vars(sys.modules[name]).get(rule):
                    plain = inspect.unwrap(function)
                    stack.enter_context(mock.patch.object(sys.modules[name], rule, plain))
        yield


# A program's own modules


class OwnKernel(awkward.OwnKernel):
    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return rows * torch.from_numpy(weight.detach().float().cpu().numpy()).to(rows)


@pytest.fixture
def awkward_model(monkeypatch):
    monkeypatch.setattr(awkward, "OwnKernel", OwnKernel)
    return awkward.new_model()


def on_its_device(loss_of):
    def moved(model, batch):
        device = next(model.parameters()).device
        return loss_of(
            model, torch.utils._pytree.tree_map_only(torch.Tensor, lambda it: it.to(device), batch)
        )

    return moved


def awkward_batch(step, rank, index):
    """In lock-step a layer that is called twice sees the micro-batches in another order."""
    batch = awkward.make_batch(step, rank, index)
    return batch | {"order": tuple(dict.fromkeys(batch["order"]))}


@pytest.mark.parametrize("backward", [one_by_one, sluice.backward], ids=["plain", "lock-step"])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_shard_matches_pytorch(awkward_model, placement, backward, folder):
    plain = Plain(awkward_model)
    model, optimizer = sluice.shard(awkward_model, settings(placement, folder) | CUDA | FP32)
    assert model.temperature.device.type == GPU
    steps = make_steps(awkward_batch, 4, lambda step, rank: 0 if (step, rank) == (1, 1) else 2)
    assert_steps_match(model, optimizer, plain, on_its_device(awkward.loss_of), steps, backward)


def encoder(dropout):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 4)


@on_its_device
def squared(model, rows):
    return (model(rows).float() - rows.flip(1)).square().mean()


def steps_of(model, optimizer, loss_of, steps):
    results = []
    for by_rank in steps:
        losses = sluice.backward(model, lambda it: loss_of(model, it), by_rank[sluice.rank()])
        results.append((losses, optimizer.step()))
    return [([it.item() for it in losses], result) for losses, result in results]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_shard_in_16_bits_follows_pytorch(precision):
    model = encoder(dropout=0)
    plain = Plain(model)
    more = {"train.precision": precision, "scaler.initial_scale": 1024}
    model, optimizer = sluice.shard(model, settings("host") | CUDA | more)
    steps = make_steps(lambda *_: torch.randn(2, 16, 256), 3)
    for (losses, result), by_rank in zip(
        steps_of(model, optimizer, squared, steps), steps, strict=True
    ):
        expected, norm = plain.step(squared, by_rank)
        assert losses == pytest.approx(expected[sluice.rank()], rel=0.02)
        assert result.grad_norm == pytest.approx(norm, rel=0.05)


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_shard_gives_the_same_bits_while_the_gpu_lags(has_own_stream, folder):
    """The host runs far ahead here, so a copy that waits for too little changes the result."""

    def lagging(model, rows):
        torch.cuda._sleep(20_000_000)
        loss = squared(model, rows)
        loss.register_hook(lambda _: torch.cuda._sleep(20_000_000))
        return loss

    steps = make_steps(lambda *_: torch.randn(8, 32, 256).to(GPU), 3)
    outcomes = []
    for placement in PLACEMENTS:
        torch.cuda.synchronize()
        with (
            torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None),
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),  # its backward does not vary
        ):
            model, optimizer = sluice.shard(encoder(0.1), settings(placement, folder) | CUDA)
            outcomes.append((steps_of(model, optimizer, lagging, steps), sluice.state_dict(model)))
    for results, state in outcomes[1:]:
        assert results == outcomes[0][0]
        torch.testing.assert_close(state, outcomes[0][1], rtol=0, atol=0)


def test_shard_resumes_with_the_same_bits(folder):
    steps = make_steps(lambda *_: torch.randn(2, 16, 256), 4)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        model, optimizer = sluice.shard(encoder(0.1), settings() | CUDA)
        steps_of(model, optimizer, squared, steps[:2])
        sluice.save(model, folder / "run")
        expected = steps_of(model, optimizer, squared, steps[2:])
        model, optimizer = sluice.shard(encoder(0.1), settings("host") | CUDA)
        assert sluice.resume(model, folder / "run") == 2
        assert steps_of(model, optimizer, squared, steps[2:]) == expected


def test_from_pretrained_matches_transformers(folder):
    oracle.save_model(MODELS["llama"], folder / "model")
    plain = Plain(oracle.load_model(folder / "model"))
    model, optimizer = sluice.from_pretrained(folder / "model", settings("host") | CUDA | FP32)
    loss_of = on_its_device(lambda model, ids: model(input_ids=ids, labels=ids).loss)
    steps = make_steps(lambda *_: torch.randint(VOCABULARY, (2, 24)), 2)
    for (losses, result), by_rank in zip(
        steps_of(model, optimizer, loss_of, steps), steps, strict=True
    ):
        expected, norm = plain.step(loss_of, by_rank)
        assert losses == pytest.approx(expected[0], abs=1e-4)
        assert result.grad_norm == pytest.approx(norm, rel=1e-4)


# The command, on transformers' layers

# Some of these models have gradients of mere rounding, which a smaller eps would blow up.
SETTINGS = RECIPE | CUDA | {"model.implementation": "transformers", "optimizer.eps": 1e-4}


@pytest.fixture
def program(tmp_path_factory):
    return Sluice(tmp_path_factory.mktemp("s"))


def set_up(program, name, records):
    folder = oracle.save_model(MODELS[name], program.folder / "model")
    return SETTINGS | program.records(records) | {"model.path": folder, "data.sequence_length": 128}


def train(program, given):
    """In this process, which saves starting another."""
    given = program.with_output(given) | {"data.cache": program.folder / "cache"}
    assert sluice.train(program.config, given | {"checkpoint.at_end": False})
    return Run(given["output"], None)


def expected_of(given, records):
    with without_fla():
        return oracle.train(given["model.path"], records, given)


def assert_follows(run, trained):
    assert run.summary["plan"]["precision"] == "bf16"
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.03)


@pytest.mark.parametrize("name", MODELS)
def test_fp32_matches_transformers(program, name, capfd):
    given = set_up(program, name, RAGGED_ROWS[:8]) | FP32
    run = train(program, given | OFFLOADED | {"memory.activations": "recompute"})
    oracle.assert_matches(run, expected_of(given, RAGGED_ROWS[:8]))
    assert ("Kernels: Liger's" in capfd.readouterr().out) == (HAS_LIGER and name != "gpt2")


@pytest.mark.parametrize(
    ("name", "records"),
    [
        pytest.param("llama", FULL_ROWS, id="llama-full"),
        # In bf16, transformers itself misses this Gemma 4's gradient norm by up to a fifth.
        *(pytest.param(name, RAGGED_ROWS, id=name) for name in MODELS if name != "gemma4"),
    ],
)
def test_bf16_follows_transformers(program, name, records, capfd):
    given = set_up(program, name, records) | {"train.micro_tokens": 128}
    run = train(program, given | OFFLOADED | {"memory.activations": "host"})
    assert_follows(run, expected_of(given, records))
    said = capfd.readouterr().out
    assert ("fla's gated delta rule" in said) == (HAS_FLA and "qwen3_5" in name)
    assert ("records share a row" in said) == (name not in ("gpt2", "nemotron_h"))


def test_bf16_needs_neither_liger_nor_fla(program, monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "liger_kernel", None)
    monkeypatch.setitem(sys.modules, "fla", None)
    given = set_up(program, "qwen3_5", RAGGED_ROWS)
    assert_follows(train(program, given), expected_of(given, RAGGED_ROWS))
    assert "installing liger-kernel and fla-core" in capfd.readouterr().out


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_5"])
def test_packed_records_do_not_see_each_other_in_the_fused_kernels(name, tmp_path):
    folder = oracle.save_model(MODELS[name], tmp_path)
    model = oracle.load_model(folder).to(GPU, torch.bfloat16)
    kernels = Kernels(model, model.device, torch.bfloat16)
    tokens = torch.randint(3, VOCABULARY, (sum(LENGTHS),))
    inputs = packing.inputs(tokens.to(GPU), LENGTHS)
    embedded = model.get_input_embeddings()(inputs.pop("input_ids")).detach().requires_grad_()
    with kernels.in_force(packed=True):
        logits = model(inputs_embeds=embedded, **inputs, use_cache=False).logits[0].split(LENGTHS)
        logits[2].float().square().sum().backward()
    reached = [bool(it.any()) for it in embedded.grad[0].split(LENGTHS)]
    assert reached == [record == 2 for record in range(len(LENGTHS))]

    with without_fla(), torch.no_grad():
        plain = oracle.load_model(folder)
        for ids, own in zip(tokens.split(LENGTHS), logits, strict=True):
            expected = plain(input_ids=ids[None], use_cache=False).logits[0]
            assert (own.float().cpu() - expected).norm() < 0.1 * expected.norm()


@pytest.mark.skipif(not HAS_LIGER, reason="needs liger-kernel")
@pytest.mark.parametrize(
    ("config", "names"),
    [
        (LLAMA, "RMSNorm, SwiGLU, RoPE"),
        (LLAMA | {"hidden_act": "gelu"}, "RMSNorm, RoPE"),  # not the approximation that it has
        (FAMILIES["gemma3_text"], "GeGLU, RMSNorm, RoPE"),
        (FAMILIES["olmo2"], "RMSNorm, SwiGLU"),
        (MODELS["qwen3_5"], "RMSNorm, SwiGLU"),
        (MODELS["gemma4"], "GeGLU, RMSNorm"),
    ],
    ids=["llama", "llama-gelu", "gemma3", "olmo2", "qwen3_5", "gemma4"],
)
def test_ligers_kernels_replace_only_what_they_compute(config, names, tmp_path):
    plain = oracle.load_model(oracle.save_model(config, tmp_path))
    model = copy.deepcopy(plain)
    kernels = Kernels(model, torch.device(GPU), torch.float32)
    assert kernels.describe() == f"Liger's {names}"
    ids = torch.randint(4, VOCABULARY, (2, 5))
    with kernels.in_force():
        model.to(GPU)(input_ids=ids.to(GPU), labels=ids.to(GPU), use_cache=False).loss.backward()
    with without_fla():
        plain(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    gradients = [{name: it.grad for name, it in each.named_parameters()} for each in (model, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4, check_device=False)


def test_a_process_can_train_again(program):
    """In a new one, where Sluice is first on the GPU and so sets up LibTorch's allocator."""
    given = set_up(program, "gpt2", RAGGED_ROWS) | {"data.cache": program.folder / "cache"}
    runs = json.dumps([program.with_output(given) for _ in range(3)], default=str)
    script = "import json, sys, sluice\nfor it in json.loads(sys.argv[2]):\n"
    script += "  assert sluice.train(sys.argv[1], it)"
    package = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = program.call([sys.executable, "-c", script, program.config, runs], package)
    assert done.returncode == 0, done.stdout + done.stderr


def test_placements_give_the_same_bits(program):
    """Rows this short are one block of FlashAttention's backward, so that does not vary."""
    records = random_records([60, 3, 31, 20, 64, 2, 47, 9] * 2, VOCABULARY)
    given = set_up(program, "llama", records) | {"model.dropout": 0.1, "train.micro_tokens": 64}
    given |= {"memory.nvme_paths": program.folder / "swap"}
    reference = train(program, given)
    for tier in ("host", "nvme"):
        placement = dict.fromkeys([*OFFLOADED, "memory.activations"], tier)
        assert_same_bits(train(program, given | placement), reference)


def test_lora_follows_the_native_layers_on_the_cpu(program):
    """test_lora.py holds those to PEFT."""
    given = set_up(program, "llama", RAGGED_ROWS) | {"lora.rank": 4}
    expected = train(
        program, given | FP32 | {"train.device": "cpu", "model.implementation": "native"}
    )
    exact = train(program, given | FP32)
    torch.testing.assert_close(exact.weights, expected.weights, rtol=0, atol=2e-5)
    fast = train(program, given | OFFLOADED)
    assert fast.series("loss") == pytest.approx(expected.series("loss"), abs=5 / 256)
    assert fast.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.03)


def test_the_program_matches_transformers_on_two_ranks(program):
    given = set_up(program, "llama", RAGGED_ROWS[:9]) | FP32  # the last step leaves a rank no row
    run = program.train(given | OFFLOADED, ranks=2, chaos=1)
    oracle.assert_matches(run, expected_of(given, RAGGED_ROWS[:9]))
    assert (run.summary["device"], run.summary["implementation"]) == (GPU, "transformers")


def test_the_program_generates_transformers_tokens(program):
    folder = oracle.save_model(MODELS["qwen3_5"], program.folder / "model")
    oracle.forbid_repeats(folder)
    prompts = [record["input_ids"] for record in RAGGED_ROWS[1:4]]
    flags = ["--max-tokens", 9, f"train.device={GPU}", "train.precision=fp32"]
    done = program.generate(folder, prompts, *flags)
    model = oracle.load_model(folder).eval()
    with without_fla():
        assert completions(done) == [oracle.complete_greedily(model, it, 9) for it in prompts]


@pytest.mark.parametrize(("kind", "precision"), [("qwen3_vl", "fp32"), ("gemma3", "bf16")])
def test_images_follow_transformers(program, kind, precision):
    if importlib.util.find_spec("trl") is None:
        pytest.skip("needs trl's chat templates")
    import test_images

    given, processor = test_images.set_up(program, kind)
    trained = test_images.train(oracle.load_model(given["model.path"]), processor)
    run = train(program, given | CUDA | OFFLOADED | {"train.precision": precision})
    (oracle.assert_matches if precision == "fp32" else assert_follows)(run, trained)
