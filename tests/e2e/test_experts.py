"""What only mixtures have. test_families.py and others try them as they try every family."""

import json

import peft
import pytest
import torch

import adapters
import oracle
from harness import OFFLOADED, assert_same_bits, random_records, weights_in
from oracle import MIXTURES, RECIPE, VOCABULARY

# The last step leaves two of three ranks with no row, and most experts with no token.
RECORDS = random_records([37, 2, 3, 20, 2, 5, 31, 4, 19, 23, 8, 11, 2], VOCABULARY)
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def on_records(sluice, config, **options):
    folder = oracle.save_model(config, sluice.folder / "base", **options)
    return {"model.path": folder} | sluice.records(RECORDS) | RECIPE


class Balanced:
    """transformers' loss, with its balancing loss for each record alone."""

    def __init__(self, model, weight):
        self.model, self.weight = model, weight
        self.losses, self.max_loads, self.idle = [], [], []
        self.seen = []
        for name, module in model.named_modules():
            if name.endswith((".mlp.gate", ".mlp.router")):
                module.register_forward_hook(lambda _, __, output: self.seen.append(output))

    def of_record(self, record):
        self.seen = []
        ids = torch.tensor([record["input_ids"]])
        output = self.model(input_ids=ids, output_router_logits=True)
        experts = self.seen[0][0].shape[1]
        counts = torch.stack([it[2].flatten().bincount(minlength=experts) for it in self.seen])
        if self.model.config.model_type != "glm4_moe":
            return output.aux_loss, counts
        # transformers has no such loss for it. This is DeepSeek-V3's, on the same scale.
        scores = torch.cat([it[0] for it in self.seen]).sigmoid()
        probabilities = (scores / scores.sum(1, keepdim=True)).mean(0)
        return experts * (counts.sum(0) / len(scores) * probabilities).sum(), counts

    def loss(self, batch):
        losses, counts = zip(*map(self.of_record, batch), strict=True)
        balancing, counts = sum(losses) / len(batch), sum(counts).double()
        self.losses.append(balancing.item())
        self.max_loads.append((counts.amax(1) / counts.mean(1)).max().item())
        self.idle.append((counts == 0).double().mean().item())
        return oracle.loss_of(self.model, batch) + self.weight * balancing


@pytest.mark.long_except("qwen3_moe-3", "glm4_moe-2")
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", MIXTURES)
def test_the_balancing_loss_is_each_records_own_on_any_split(sluice, family, ranks):
    settings = on_records(sluice, MIXTURES[family]) | {"objective.router_loss": 0.3}
    split = {
        1: {},
        2: {"train.sequence_parallel": 2, "train.micro_batch": 3},
        3: {"train.micro_batch": 1, "train.sweep": 1, "memory.activations": "recompute"},
    }
    run = sluice.train(settings | split[ranks], ranks)
    method = Balanced(oracle.load_model(settings["model.path"]), 0.3)
    batches = [RECORDS[first : first + 4] for first in range(0, len(RECORDS), 4)]
    oracle.assert_matches(run, oracle.optimize(method.model, batches, method.loss, RECIPE))
    assert run.series("router_loss") == pytest.approx(method.losses, abs=1e-4)
    assert run.series("max_expert_load") == pytest.approx(method.max_loads)
    assert run.series("idle_experts") == pytest.approx(method.idle)
    assert method.idle[-1] > 0


def test_the_config_weighs_the_loss_only_if_it_asks_for_the_routers_logits(sluice):
    def first_step(config, **changes):
        settings = {"model.path": sluice.bare_model(config), "train.steps": 1}
        return sluice.train(settings | sluice.records(RECORDS) | changes).events("step")[0]

    config = MIXTURES["mixtral"] | {"router_aux_loss_coef": 0.5}
    plain = first_step(config)
    config["output_router_logits"] = True
    assert first_step(config)["loss"] == pytest.approx(plain["loss"] + 0.5 * plain["router_loss"])
    assert first_step(config, **{"objective.router_loss": 0})["loss"] == plain["loss"]


@pytest.mark.long_except("glm4_moe-int8")
@pytest.mark.parametrize(
    ("family", "state"), [("glm4_moe", "int8"), ("gpt_oss", "bf16"), ("qwen2_moe", "fp32")]
)
def test_placements_and_a_resume_give_the_same_bits(sluice, family, state):
    settings = on_records(sluice, MIXTURES[family]) | {"objective.router_loss": 0.1}
    settings |= {"train.precision": "bf16", "optimizer.state": state, "train.micro_batch": 1}
    settings |= {"memory.nvme_paths": sluice.folder / "swap", "checkpoint.every": 2}
    reference = sluice.train(settings, ranks=2)
    on_disk = dict.fromkeys([*OFFLOADED, "memory.activations"], "nvme")
    for placement in (on_disk, OFFLOADED | {"memory.activations": "recompute"}):
        assert_same_bits(sluice.train(settings | placement, ranks=2, chaos=1), reference)
    resume = {"checkpoint.resume": reference.output / "checkpoints/step-2"}
    resumed = sluice.train(settings | resume, ranks=2)
    torch.testing.assert_close(resumed.weights, reference.weights, rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_a_checkpoint_goes_on_with_other_ranks(sluice, family):
    settings = sluice.with_output(on_records(sluice, MIXTURES[family]))
    sluice.train(settings | {"train.stop_after": 2}, ranks=3)
    run = sluice.train(settings, ranks=2)
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, RECIPE))


@pytest.mark.long_except("qwen3_moe-nf4-16")
@pytest.mark.parametrize("tokens", [16, 2048])
@pytest.mark.parametrize("kind", ["all", "lora", "nf4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "gpt_oss"])
def test_the_plan_has_room_for_what_a_mixture_holds(sluice, family, kind, tokens):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"num_attention_heads": 4, "head_dim": 32, "shared_expert_intermediate_size": 256}
    sizes |= {"num_local_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 1}
    settings = {"model.path": sluice.bare_model(MIXTURES[family] | sizes), "data.train": "random"}
    settings |= {"data.sequence_length": 16, "train.global_batch": tokens // 16, "train.steps": 1}
    settings |= {"all": {}, "lora": {"lora": {}}, "nf4": {"lora": {}, "model.quantize": "nf4"}}[
        kind
    ]
    summary = sluice.train(settings | {"export.at_end": False}).summary
    peak, predicted = (summary[key]["device"] for key in ("peak_bytes", "predicted_bytes"))
    assert peak <= predicted <= 1.5 * peak


def stored_shapes(folder):
    return {name: tensor.shape for name, tensor in weights_in(folder).items()}


@pytest.mark.long_except("mixtral")
@pytest.mark.parametrize("family", MIXTURES)
def test_fused_files_read_the_same_and_exports_are_as_published(sluice, family):
    settings = on_records(sluice, MIXTURES[family]) | {"train.steps": 2}
    published = sluice.train(settings)
    sluice.tool("export", published.output, "again")
    for export in (published.output / "model", sluice.folder / "again"):
        assert stored_shapes(export) == stored_shapes(settings["model.path"])

    fused = oracle.save_model(MIXTURES[family], sluice.folder / "fused", save_original_format=False)
    assert "model.layers.2.mlp.experts.down_proj" in stored_shapes(fused)
    assert_same_bits(sluice.train(settings | {"model.path": fused}), published)


def test_the_bias_that_steers_the_choice_keeps_every_bit_in_bf16(sluice):
    settings = on_records(sluice, MIXTURES["glm4_moe"])
    settings |= {"train.precision": "bf16", "export.dtype": "bf16", "optimizer.type": "adam"}
    run = sluice.train(settings)
    sluice.tool("export", run.output, "again")
    given = weights_in(settings["model.path"])[BIAS]
    assert not given.bfloat16().float().equal(given)
    for export in (run.output / "model", sluice.folder / "again"):
        torch.testing.assert_close(weights_in(export)[BIAS], given, rtol=0, atol=0)
    assert run.summary["parameters"] == oracle.load_model(settings["model.path"]).num_parameters()


@pytest.mark.long_except("mixtral-w1,w3-1")
@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("mixtral", "w1,w3", 1),
        ("mixtral", "q_proj,v_proj", 0),
        ("qwen3_moe", "q_proj,gate_proj,up_proj,down_proj", 2),
        ("glm4_moe", "experts.down_proj", 1),
        ("glm4_moe", "shared_experts.up_proj,mlp.down_proj", 0),
        ("gpt_oss", "experts", 2),
    ],
)
def test_lora_on_some_of_a_mixture_matches_peft(sluice, family, targets, adapted):
    settings = on_records(sluice, MIXTURES[family]) | {"lora.rank": 2, "lora.targets": targets}
    trained = oracle.train_model(adapters.untrained(sluice, settings), RECORDS, RECIPE)
    run = sluice.train(settings, ranks=2)
    adapters.assert_matches(run, trained)
    assert sum("layers.2.mlp.experts." in name for name in run.weights) == 2 * adapted
    sluice.tool("export", run.output, "merged", "--merge-lora")
    oracle.assert_same_loss(oracle.load_model(sluice.folder / "merged"), trained.model, RECORDS[:4])


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen2_moe", {"target_modules": "all-linear"}),
        (
            "gpt_oss",
            {"target_parameters": ["0.mlp.experts.gate_up_proj", "1.mlp.experts.down_proj"]},
        ),
    ],
)
def test_an_adapter_that_peft_made_is_merged_as_peft_does(sluice, family, targets):
    settings = on_records(sluice, MIXTURES[family]) | {"optimizer.lr": 0, "train.steps": 1}
    config = peft.LoraConfig(r=3, init_lora_weights=False, **targets)
    model = peft.get_peft_model(oracle.load_model(settings["model.path"]), config)
    model.save_pretrained(sluice.folder / "adapter")
    assert any(".experts." in name for name in weights_in(sluice.folder / "adapter"))
    run = sluice.train(settings | {"model.path": sluice.folder / "adapter"})
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(oracle.load_model(run.output / "model").state_dict(), expected)


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (MIXTURES["olmoe"], {"lora.dropout": 0.05}, "leave the experts out"),
        (MIXTURES["olmoe"], {"lora.targets": "q_proj,up_proj"}, "both or neither"),
        (MIXTURES["olmoe"], {"lora.targets": "gate"}, "not a projection"),
        (oracle.LLAMA, {"objective.router_loss": 0.01}, "has no experts"),
    ],
)
def test_refusals(sluice, config, changes, words):
    settings = {"model.path": sluice.bare_model(config), "data.train": "random"}
    assert words in sluice.refusal(settings | changes)


def test_an_expert_that_does_not_fit_is_named_as_in_the_files(sluice):
    settings = on_records(sluice, MIXTURES["mixtral"])
    file = settings["model.path"] / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"intermediate_size": 54}))
    assert "block_sparse_moe.experts.0.w1.weight" in sluice.refusal(settings)
