"""The same program on a GPU. Several ranks share one, over real NCCL."""

import math

import pytest
import torch

import adapters
import objectives
import oracle
import quantizing
import test_mesh
from harness import (
    CHECKOUT,
    MPIRUN,
    OFFLOADED,
    PROGRAM,
    assert_same_bits,
    completions,
    random_records,
)
from oracle import FAMILIES, GPT2, LLAMA, RECIPE, TEXT_FAMILIES, VOCABULARY
from test_divergence import one_bad_batch
from test_fp8 import assert_rounding_once_keeps_the_bits

pytestmark = pytest.mark.gpu

CUDA = {"train.device": "cuda"}
# Heads that cuDNN and FlashAttention take.
FUSED = {
    "gpt2": GPT2 | {"n_embd": 128, "n_head": 2},
    "llama": LLAMA | {"hidden_size": 192, "intermediate_size": 256, "tie_word_embeddings": True},
    "mistral": FAMILIES["mistral"] | {"hidden_size": 96},
    "qwen3": FAMILIES["qwen3"] | {"hidden_size": 64, "head_dim": 64},
    "wide": FAMILIES["qwen3"] | {"hidden_size": 64, "head_dim": 128},  # for cuDNN on ragged rows
}
FULL_ROWS = random_records([128] * 24, VOCABULARY)
LENGTHS = [128, 3, 77, 20, 64, 1, 101, 9]
RAGGED_ROWS = random_records(LENGTHS * 3, VOCABULARY)


@pytest.mark.parametrize(
    ("family", "ranks"), [("gpt2", None), ("qwen2", None), ("qwen3", 2), ("llama3", 3)]
)
def test_fp32_matches_transformers(sluice, family, ranks):
    folder = oracle.save_model(FAMILIES[family], sluice.folder / "model")
    records = RAGGED_ROWS[:21]  # the last step leaves ranks with no rows
    settings = {"model.path": folder, "train.precision": "fp32"} | sluice.records(records)
    run = sluice.train(settings | RECIPE | CUDA, ranks)
    oracle.assert_matches(run, oracle.train(folder, records, RECIPE))
    assert (run.summary["device"], run.summary["collectives"]) == ("cuda", "nccl")


@pytest.mark.parametrize("records", [FULL_ROWS, RAGGED_ROWS], ids=["full", "ragged"])
@pytest.mark.parametrize("family", FUSED)
def test_bf16_follows_transformers(sluice, family, records):
    assert_bf16_follows_transformers(sluice, FUSED[family], records)


def assert_bf16_follows_transformers(sluice, config, records, recipe=RECIPE):
    folder = oracle.save_model(config, sluice.folder / "model")
    settings = {"model.path": folder, "data.sequence_length": 128} | sluice.records(records)
    run = sluice.train(settings | recipe | CUDA)
    trained = oracle.train(folder, records, recipe)
    assert run.summary["plan"]["precision"] == "bf16"
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.03)


@pytest.mark.parametrize(
    ("family", "ranks", "tokens"),
    [("gpt2", None, []), ("llama", None, [3, 50]), ("qwen3", 2, []), ("mistral", 2, [0, 7, 100])],
)
def test_lora_follows_the_cpu(sluice, family, ranks, tokens):
    """test_lora.py holds the CPU to PEFT."""
    settings = {"model.path": oracle.save_model(FUSED[family], sluice.folder / "model")}
    settings |= sluice.records(RAGGED_ROWS) | RECIPE | {"lora.rank": 5, "lora.dropout": 0.1}
    settings |= {"lora.train_tokens": tokens}
    expected = sluice.train(settings)
    exact = sluice.train(settings | CUDA | {"train.precision": "fp32"}, ranks)
    torch.testing.assert_close(exact.weights, expected.weights, rtol=0, atol=2e-5)
    fast = sluice.train(settings | CUDA | OFFLOADED, ranks)
    assert fast.series("loss") == pytest.approx(expected.series("loss"), abs=5 / 256)
    assert fast.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.03)


def benchmark_like(sluice, family):
    settings = {"model.path": sluice.bare_model(FUSED[family]), "data.train": "random"}
    return RECIPE | CUDA | settings | {"data.sequence_length": 128, "train.steps": 4}


@pytest.mark.parametrize("ranks", [2, 3])
def test_nccl_ranks_match_one_rank_in_bf16(sluice, ranks):
    settings = benchmark_like(sluice, "llama") | {"train.global_batch": 6, "train.micro_batch": 1}
    settings |= {"train.deterministic": True}
    alone = sluice.train(settings)
    shared = sluice.train(settings | OFFLOADED, ranks)
    # The micro-batches are the same, so only the order of their fp32 sum differs.
    assert shared.series("loss") == pytest.approx(alone.series("loss"), abs=1e-3)
    assert shared.series("grad_norm") == pytest.approx(alone.series("grad_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        ("gpt2", None, {"train.sweep": 2}),
        ("qwen3", None, {"train.sweep": 4}),
        ("llama", None, {"train.sweep": 4, "optimizer.clip_norm": 0}),
        ("gpt2", 2, {"train.sweep": 1}),
        ("llama", None, {"train.sweep": 4, "optimizer.state": "int8", "train.precision": "fp8"}),
        ("gpt2", None, {"train.sweep": 1, "optimizer.state": "bf16"}),
    ],
)
def test_placements_give_the_same_bits(sluice, family, ranks, changes):
    settings = benchmark_like(sluice, family) | changes
    settings |= {"model.dropout": 0.1, "train.deterministic": True, "train.micro_batch": 1}
    settings |= {"memory.nvme_paths": sluice.folder / "swap"}
    reference = sluice.train(settings | {"optimizer.overlap": "none"}, ranks)
    for chaos, placement in enumerate(
        [
            OFFLOADED | {"memory.activations": "host"},
            dict.fromkeys([*OFFLOADED, "memory.activations"], "nvme"),
            {"memory.optimizer": "host", "memory.activations": "recompute"},
        ]
    ):
        assert_same_bits(sluice.train(settings | placement, ranks, chaos), reference)


def test_cudnn_repeats_its_dropout_when_recomputing(sluice):
    settings = benchmark_like(sluice, "llama") | {"model.dropout": 0.5, "train.steps": 1}
    kept = sluice.train(settings)
    again = sluice.train(settings | {"memory.activations": "recompute"})
    assert again.series("grad_norm") == pytest.approx(kept.series("grad_norm"), rel=1e-3)
    other = sluice.train(settings | {"model.dropout": 0})
    assert other.series("grad_norm") != pytest.approx(kept.series("grad_norm"), rel=1e-2)


@pytest.mark.parametrize("ranks", [None, 2])
def test_backward_overlap_skips_a_step_whose_loss_is_not_finite(sluice, ranks):
    settings = one_bad_batch(sluice, FUSED["mistral"]) | CUDA | {"train.deterministic": True}
    run = sluice.train(settings | OFFLOADED | {"optimizer.overlap": "backward"}, ranks, chaos=1)
    assert run.series("skipped") == [False, False, True, False, False]
    assert_same_bits(run, sluice.train(settings | {"optimizer.overlap": "none"}, ranks))


def test_a_save_beside_the_next_steps_resumes_with_the_same_bits(sluice):
    settings = benchmark_like(sluice, "llama") | {"train.deterministic": True}
    run = sluice.train(settings | {"checkpoint.every": 2}, chaos=1)
    resumed = sluice.train(settings | {"checkpoint.resume": run.output / "checkpoints/step-2"})
    torch.testing.assert_close(resumed.weights, run.weights, rtol=0, atol=0)


def test_a_gpu_that_is_not_there_is_no_reason_to_use_the_cpu(sluice):
    settings = benchmark_like(sluice, "llama") | {"train.device": "auto"}
    run = sluice.train(settings, prefix=["env", "CUDA_VISIBLE_DEVICES=63"], status=2)
    assert "no GPU can be used" in run.done.stderr


def test_fp32_completions_follow_the_generation_config(sluice):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    config = '{"repetition_penalty": 0.6, "no_repeat_ngram_size": 2, "eos_token_id": 2}'
    (folder / "generation_config.json").write_text(config)
    prompts = [record["input_ids"] for record in RAGGED_ROWS[:4]]
    arguments = ["train.device=cuda", "train.precision=fp32", "--max-tokens=12"]
    model = oracle.load_model(folder)
    expected = [oracle.complete_greedily(model, prompt, 12) for prompt in prompts]
    assert completions(sluice.generate(folder, prompts, *arguments)) == expected

    broken = oracle.save_model_with(LLAMA, folder, "model.norm.weight", 0, math.nan)
    done = sluice.generate(broken, prompts, *arguments, "--top-p=0.9", status=1)
    assert "not finite" in done.stderr


def test_fp16_overflows_backs_off_and_trains_on(sluice):
    folder = oracle.save_model(FUSED["llama"], sluice.folder / "model")
    settings = {"model.path": folder, "data.sequence_length": 128} | sluice.records(FULL_ROWS[:4])
    settings |= RECIPE | CUDA | OFFLOADED | {"train.precision": "fp16", "train.epochs": 16}
    run = sluice.train(settings | {"scaler.initial_scale": 2**27}, ranks=2)
    skipped, scales = run.series("skipped"), run.series("loss_scale")
    assert skipped[0]
    assert not any(skipped[-4:])
    assert scales[-1] == 2 ** (27 - sum(skipped))
    assert run.series("loss")[-1] < run.series("loss")[0] - 1


@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(sluice, devices):
    folder = oracle.save_model(FAMILIES["llama3"], sluice.folder / "model")
    settings = {"model.path": folder, "train.precision": "fp32"} | sluice.records(RAGGED_ROWS)
    settings = sluice.with_output(settings | RECIPE)
    sluice.train(settings | {"train.device": devices[0], "train.stop_after": 3})
    run = sluice.train(settings | {"train.device": devices[1]})
    assert "Resuming" in run.done.stdout
    oracle.assert_matches(run, oracle.train(folder, RAGGED_ROWS, RECIPE))


def test_a_bf16_run_resumes_with_the_same_bits_and_goes_on_on_the_cpu(sluice):
    settings = benchmark_like(sluice, "gpt2") | {"model.dropout": 0.1, "train.deterministic": True}
    unbroken = sluice.train(settings)
    broken = sluice.with_output(settings)
    stopped = sluice.train(broken | {"train.stop_after": 2})
    on_cpu = sluice.train(settings | {"train.device": "cpu", "checkpoint.resume": stopped.output})
    assert on_cpu.series("loss") == pytest.approx(unbroken.series("loss")[2:], abs=0.05)
    assert_same_bits(sluice.train(broken | OFFLOADED), unbroken)


def test_loss_falls_on_text(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/byte-llama.json", "optimizer.lr": 3e-3}
    settings |= {"model.tokenizer": "bytes", "data.train": sluice.prose(4000)}
    run = sluice.train(settings | CUDA | {"data.sequence_length": 128, "train.steps": 100})
    assert run.series("loss")[-1] < run.series("loss")[0] - 2.5
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.bfloat16}


@pytest.mark.parametrize(("family", "records"), [("gpt2", RAGGED_ROWS), ("llama", FULL_ROWS)])
def test_fp8_follows_the_cpu(sluice, family, records):
    assert_fp8_follows_the_cpu(sluice, FUSED[family], records)


def assert_fp8_follows_the_cpu(sluice, config, records, changes=None):
    """test_fp8.py holds the CPU to PyTorch."""
    settings = {"model.path": oracle.save_model(config, sluice.folder / "model")}
    settings |= sluice.records(records) | RECIPE | {"data.sequence_length": 128}
    settings |= {"train.precision": "fp8", "train.micro_batch": 4} | (changes or {})
    run, expected = sluice.train(settings | CUDA), sluice.train(settings)
    # A last bit of bf16 can move a factor by a whole step of fp8, so they agree only as fp8 does.
    assert run.series("loss") == pytest.approx(expected.series("loss"), abs=5 / 64)
    assert run.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.06)


def test_a_frozen_base_in_fp8_is_rounded_once_and_follows_the_cpu(sluice):
    assert_rounding_once_keeps_the_bits(sluice, FUSED["gpt2"], None, CUDA)
    assert_fp8_follows_the_cpu(sluice, FUSED["llama"], RAGGED_ROWS, {"lora.rank": 8})


def fused(family, **sizes):
    sizes = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16} | sizes
    return oracle.resized(FAMILIES[family], **sizes, **oracle.NO_PADDING)


GEMMAS_HEADS = {"head_dim": 256, "query_pre_attn_scalar": 144}


@pytest.mark.parametrize(
    ("config", "records"),
    [
        *(pytest.param(fused(family), RAGGED_ROWS, id=family) for family in TEXT_FAMILIES),
        pytest.param(fused("gemma2", **GEMMAS_HEADS), FULL_ROWS, id="gemma2-256-full"),
        pytest.param(fused("gemma3", **GEMMAS_HEADS), FULL_ROWS, id="gemma3-256-full"),
    ],
)
def test_each_family_follows_transformers_in_bf16(sluice, config, records):
    assert_bf16_follows_transformers(sluice, config, records)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "phi3-long"])
def test_each_family_generates_transformers_tokens_in_fp32(sluice, family):
    folder = oracle.save_model(fused(family), sluice.folder / "model")
    oracle.forbid_repeats(folder)
    prompts = [record["input_ids"] for record in RAGGED_ROWS[:4]]
    arguments = ["train.device=cuda", "train.precision=fp32", "--max-tokens=12"]
    model = oracle.load_model(folder)
    expected = [oracle.complete_greedily(model, prompt, 12) for prompt in prompts]
    assert completions(sluice.generate(folder, prompts, *arguments)) == expected


@pytest.mark.parametrize("family", ["gemma2", "phi3", "granite", "olmo3"])
def test_each_family_follows_the_cpu_in_fp8(sluice, family):
    assert_fp8_follows_the_cpu(sluice, fused(family), FULL_ROWS)


@pytest.mark.parametrize("family", ["gemma3", "phi3-long", "mistral3-ministral3"])
def test_each_family_follows_the_cpu_with_lora(sluice, family):
    """test_families.py and test_vision.py hold the CPU to PEFT."""
    settings = {"model.path": oracle.save_model(fused(family), sluice.folder / "model")}
    settings |= sluice.records(RAGGED_ROWS) | RECIPE | {"lora.rank": 5}
    expected = sluice.train(settings)
    run = sluice.train(settings | CUDA | OFFLOADED | {"memory.activations": "recompute"})
    assert run.series("loss") == pytest.approx(expected.series("loss"), abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.03)


def fused_mixture(family):
    return fused(family, moe_intermediate_size=32, shared_expert_intermediate_size=48)


@pytest.mark.parametrize("family", oracle.MIXTURES)
def test_each_mixture_follows_transformers(sluice, family):
    # In bf16 a token that is nearly tied takes another expert. In a step of four rows, that moves
    # the loss of PyTorch's own autocast by more than the tolerance.
    many = random_records(LENGTHS * 24, VOCABULARY)
    large_steps = RECIPE | {"train.global_batch": 32}
    assert_bf16_follows_transformers(sluice, fused_mixture(family), many, large_steps)
    folder, records = sluice.folder / "model", RAGGED_ROWS[:9]
    settings = {"model.path": folder, "train.precision": "fp32"} | sluice.records(records)
    run = sluice.train(settings | RECIPE | CUDA)
    oracle.assert_matches(run, oracle.train(folder, records, RECIPE))


@pytest.mark.parametrize(("family", "ranks"), [("glm4_moe", None), ("gpt_oss", 2)])
def test_a_mixtures_placements_give_the_same_bits(sluice, family, ranks):
    settings = {"model.path": sluice.bare_model(fused_mixture(family)), "train.deterministic": True}
    settings |= RECIPE | CUDA | sluice.records(RAGGED_ROWS[:12]) | {"train.micro_batch": 1}
    settings |= {"optimizer.state": "int8", "objective.router_loss": 0.1, "train.sweep": 4}
    offloaded = settings | OFFLOADED | {"memory.activations": "recompute"}
    assert_same_bits(sluice.train(offloaded, ranks, chaos=1), sluice.train(settings, ranks))


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (quantizing.MIXTURE, {"model.quantize": "nf4"}),
        (quantizing.DENSE, {"model.quantize": "fp8"}),
        (quantizing.GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}, {}),
    ],
    ids=["nf4", "fp8", "mxfp4"],
)
def test_lora_on_a_packed_base_follows_the_cpu(sluice, config, changes):
    """test_quantized.py holds the CPU to PEFT."""
    settings = {
        "model.path": sluice.bare_model(config | oracle.NO_PADDING),
        "lora.rank": 8,
    } | changes
    settings |= sluice.records(RAGGED_ROWS) | RECIPE
    expected = sluice.train(settings)
    run = sluice.train(settings | CUDA | OFFLOADED)
    assert run.series("loss") == pytest.approx(expected.series("loss"), abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(expected.series("grad_norm"), rel=0.03)


def assert_likeliest_tokens(sluice, folder, model, ranks=None):
    """Sequences of all lengths come and go, so that decoding goes through several buckets."""
    prompts = [record["input_ids"] for record in RAGGED_ROWS[:7] for _ in range(2)]
    arguments = ["train.device=cuda", "train.generation_batch=10", "--max-tokens=21", "--stop=5,6"]
    done = sluice.generate(folder, prompts, *arguments, ranks=ranks)
    for prompt, ids in zip(prompts, completions(done), strict=True):
        with torch.no_grad():  # one at a time, since LongRoPE follows the length
            ends = [model(torch.tensor([prompt + ids[:n]])).logits[0, -1] for n in range(len(ids))]
        logits = torch.stack(ends)
        # Rounding may pick the other of two that are nearly tied. A token at random is 2 behind.
        behind = logits.amax(1) - logits[range(len(ids)), ids]
        assert behind.max() < 0.15


@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        *(pytest.param(FUSED[it], None, id=it) for it in ("gpt2", "mistral")),
        pytest.param(FUSED["qwen3"], 2, id="qwen3"),
        *(pytest.param(fused(it), None, id=it) for it in ("gemma2", "olmo3", "phi3-long")),
        *(pytest.param(fused_mixture(it), None, id=it) for it in ("gpt_oss", "qwen2_moe")),
    ],
)
def test_bf16_completions_are_transformers_likeliest_tokens(sluice, config, ranks):
    folder = oracle.save_model(config, sluice.folder / "model")
    assert_likeliest_tokens(sluice, folder, oracle.load_model(folder), ranks)


def test_bf16_completions_of_adapters_on_a_packed_base(sluice):
    _, packed, expanded = quantizing.save(quantizing.GPT_OSS, sluice.folder, quantizing.mxfp4)
    settings = {"model.path": packed, "lora.rank": 8} | sluice.records(RAGGED_ROWS[:8])
    run = sluice.train(settings | RECIPE | CUDA | {"optimizer.lr": 0.02})
    assert_likeliest_tokens(
        sluice, run.output, adapters.with_adapter(expanded, run.output / "model")
    )


IN_BYTES = FUSED["llama"] | {"vocab_size": 256}


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", None), ("bf16", 2)])
def test_dpo_follows_pytorch(sluice, precision, ranks):
    settings = objectives.dpo_settings(sluice, IN_BYTES) | CUDA | OFFLOADED
    run = sluice.train(settings | {"train.precision": precision}, ranks)
    method = objectives.Dpo(oracle.load_model(settings["model.path"]), settings)
    trained = method.train(objectives.in_batches(objectives.PAIRS, 4))
    assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-12)
    if precision == "fp32":
        oracle.assert_same_steps(run, trained)
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)


@pytest.mark.parametrize(("precision", "ranks"), [("fp32", None), ("bf16", 2)])
def test_grpo_follows_pytorch(sluice, precision, ranks):
    settings = objectives.grpo_settings(sluice, IN_BYTES) | CUDA | OFFLOADED
    settings |= {"objective.updates_per_rollout": 2, "objective.top_p": 0.95, "optimizer.lr": 1e-4}
    settings |= {"objective.mixup_alpha": 0.4, "objective.mixup_every": 2}
    run = sluice.train(settings | {"train.precision": precision}, ranks)
    method = objectives.Grpo(oracle.load_model(settings["model.path"]), settings)
    trained = method.train(objectives.logged_rollouts(sluice))
    assert (run.series("ratio")[0], run.series("kl")[0]) == (1, 0)
    if precision == "fp32":
        oracle.assert_same_steps(run, trained)
    assert run.series("grad_norm")[0] == pytest.approx(trained.norms[0], rel=0.03)


@pytest.mark.parametrize(
    ("model", "records"),
    [(FUSED["llama"], FULL_ROWS), (FUSED["qwen3"] | {"num_key_value_heads": 1}, RAGGED_ROWS)],
    ids=["cudnn", "flash"],
)
def test_two_nccl_ranks_share_each_row(sluice, model, records):
    folder = oracle.save_model(model, sluice.folder / "model")
    settings = {"model.path": folder, "data.sequence_length": 128, "train.sequence_parallel": 2}
    run = sluice.train(settings | sluice.records(records) | RECIPE | CUDA | OFFLOADED, 2, chaos=1)
    trained = oracle.train(folder, records, RECIPE)
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.03)


@pytest.mark.parametrize(
    ("family", "shards", "experts"), [("qwen2_moe", 2, 1), ("qwen3_moe", 4, 2), ("gpt_oss", 2, 2)]
)
def test_each_mesh_of_four_nccl_ranks_matches_transformers(sluice, family, shards, experts):
    settings = test_mesh.on(sluice, test_mesh.mixture(family)) | test_mesh.mesh(shards, experts)
    run = sluice.train(settings | CUDA | {"train.precision": "fp32", "train.sweep": 2}, 4)
    trained = oracle.train(settings["model.path"], test_mesh.RECORDS, test_mesh.STEPS)
    oracle.assert_matches(run, trained)


def test_a_checkpoint_moves_between_meshes_of_nccl_ranks(sluice):
    settings = test_mesh.on(sluice, test_mesh.mixture("qwen3_moe")) | CUDA
    settings = sluice.with_output(settings | {"train.precision": "fp32"})
    sluice.train(settings | test_mesh.mesh(1) | {"train.stop_after": 1}, 2)
    run = sluice.train(settings | test_mesh.mesh(2, 2), 2)
    assert "Resuming" in run.done.stdout
    trained = oracle.train(settings["model.path"], test_mesh.RECORDS, test_mesh.STEPS)
    oracle.assert_matches(run, trained)


def test_divided_experts_follow_whole_ones_in_bf16(sluice):
    settings = test_mesh.on(sluice, test_mesh.mixture("qwen3_moe")) | CUDA
    settings |= {"train.precision": "bf16"}
    divided, whole = sluice.train(settings | test_mesh.mesh(2, 2), 2), sluice.train(settings)
    assert divided.series("loss") == pytest.approx(whole.series("loss"), abs=5 / 256)
    assert divided.series("grad_norm") == pytest.approx(whole.series("grad_norm"), rel=0.03)


def test_doctor_checks_nccl_ranks_together(sluice):
    done = sluice.call([MPIRUN, "-n", "2", PROGRAM, "doctor"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "same losses on all ranks" in done.stdout


def test_a_tiled_mlp_follows_a_whole_one(sluice):
    model = sluice.bare_model(FUSED["llama"] | {"max_position_embeddings": 40_000})
    settings = {"model.path": model} | sluice.records(random_records([20_000], VOCABULARY)) | CUDA
    whole, tiled = (sluice.train(settings | {"data.sequence_length": n}) for n in (32_768, 40_000))
    assert tiled.series("loss") == pytest.approx(whole.series("loss"), abs=1e-3)
    assert tiled.series("grad_norm") == pytest.approx(whole.series("grad_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "records", "changes"),
    [
        ("qwen3", FULL_ROWS, {}),
        ("gpt2", RAGGED_ROWS, {}),
        ("mistral", RAGGED_ROWS, {"lora.rank": 20, "lora.dropout": 0.1}),
        (
            "llama",
            RAGGED_ROWS,
            {"train.precision": "fp8", "optimizer.state": "int8"} | {"memory.optimizer": "device"},
        ),
    ],
)
def test_compute_sanitizer_is_clean(sluice, family, records, changes):
    settings = benchmark_like(sluice, family) | sluice.records(records) | OFFLOADED | changes
    settings |= {"train.steps": 2, "model.dropout": 0.1, "memory.activations": "host"}
    # With LibTorch's cache off each tensor is an allocation of its own, so overruns are seen.
    checker = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=9"]
    run = sluice.train(settings, prefix=checker)
    assert "ERROR SUMMARY: 0 errors" in run.done.stdout
