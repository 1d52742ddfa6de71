"""Tiny models of every family, and how transformers and torch.optim train them."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

torch.set_num_threads(1)  # OpenMP's threads spin, which crawls when tests share the cores

VOCABULARY = 101

# No size divides by 2, 3 or 8 unless the architecture needs it to.
LLAMA = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 160,
    "initializer_range": 0.1,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    "n_embd": 35,
    "n_layer": 3,
    "n_head": 5,
    "n_positions": 160,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
} | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 40,
}
# These families' own special tokens lie beyond the small vocabulary.
SMALL_IDS = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
# The padding token's embedding is zero. In a record that starts with it, every norm multiplies a
# gradient by 1000, and all others then underflow in fp8.
NO_PADDING = {"pad_token_id": None}
GEMMA = LLAMA | {"head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 5}
GEMMA3 = GEMMA | {
    "model_type": "gemma3_text",
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
# Six of each head's eight channels rotate.
PHI3 = LLAMA | SMALL_IDS | {"model_type": "phi3", "hidden_size": 48, "partial_rotary_factor": 0.75}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 50.0,
    "short_factor": [1.1, 1.4, 1.9],
    "long_factor": [1.6, 3.7, 9.0],
}
MINISTRAL3 = LLAMA | {
    "model_type": "ministral3",
    "head_dim": 10,
    "rope_parameters": YARN_ROPE
    | {"factor": 16.0, "original_max_position_embeddings": 10, "llama_4_scaling_beta": 0.3}
    | {"mscale": 1.0, "mscale_all_dim": 0.6},
}
EXPERTS = LLAMA | SMALL_IDS | {"num_experts_per_tok": 2, "moe_intermediate_size": 19}
MIXTURES = {
    "qwen3_moe": EXPERTS
    | {"model_type": "qwen3_moe", "num_experts": 7, "norm_topk_prob": True}
    | {"head_dim": 14, "mlp_only_layers": [1]},
    "qwen2_moe": EXPERTS
    | {"model_type": "qwen2_moe", "num_experts": 5, "shared_expert_intermediate_size": 29}
    | {"use_sliding_window": True, "sliding_window": 5},
    "mixtral": EXPERTS | {"model_type": "mixtral", "num_local_experts": 5, "sliding_window": 7},
    "olmoe": EXPERTS | {"model_type": "olmoe", "num_experts": 11, "num_experts_per_tok": 3},
    "gpt_oss": EXPERTS
    | {"model_type": "gpt_oss", "num_local_experts": 5, "head_dim": 10, "sliding_window": 5}
    | {"rope_parameters": YARN_ROPE | {"truncate": False}},
    "glm4_moe": EXPERTS
    | {"model_type": "glm4_moe", "n_routed_experts": 12, "n_group": 4, "topk_group": 2}
    | {"num_experts_per_tok": 3, "routed_scaling_factor": 1.5, "n_shared_experts": 2}
    | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 11,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 2,
}


def with_vision(model_type, text_config, **options):
    """A model for images and text. No record holds its image token."""
    parts = {"text_config": text_config, "vision_config": VISION, "image_token_index": 1000}
    return {"model_type": model_type} | parts | options


FAMILIES = {
    "gpt2": GPT2,
    "gpt2-variants": GPT2
    | {
        "activation_function": "gelu",
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": False,
        "n_inner": 47,
    },
    "llama2": LLAMA
    | {
        "num_key_value_heads": 6,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "llama3": LLAMA | {"rope_parameters": LLAMA3_ROPE, "head_dim": 10},
    "yi": LLAMA
    | {
        "pad_token_id": 0,
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 5e6},
    },
    "smollm": LLAMA | {"tie_word_embeddings": True, "pad_token_id": 2, "num_key_value_heads": 3},
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": LLAMA
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
        "rope_parameters": YARN_ROPE,
    },
    "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 14, "tie_word_embeddings": True},
    # Scores and logits are about as large as these caps.
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 0.7, "final_logit_softcapping": 2.5},
    "gemma3_text": GEMMA3,
    # No record passes the first one's original length. Some records pass the second's.
    "phi3": PHI3
    | {"rope_parameters": LONG_ROPE, "sliding_window": 9}
    | {"original_max_position_embeddings": 160, "max_position_embeddings": 640},
    "phi3-long": PHI3
    | {"rope_parameters": LONG_ROPE, "tie_word_embeddings": True}
    | {"original_max_position_embeddings": 10},
    "granite": LLAMA
    | {
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.7,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.3,
    },
    "olmo2": LLAMA | SMALL_IDS | {"model_type": "olmo2"},
    "olmo3": LLAMA
    | SMALL_IDS
    | {
        "model_type": "olmo3",
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": YARN_ROPE | {"attention_factor": 1.2},
        },
    },
    "smollm3": LLAMA | SMALL_IDS | {"model_type": "smollm3", "no_rope_layers": [1, 0, 1]},
    "ministral3": MINISTRAL3,
    "gemma3": with_vision("gemma3", GEMMA3, mm_tokens_per_image=4),
    "mistral3": with_vision(
        "mistral3",
        LLAMA | {"model_type": "mistral", "head_dim": 10, "sliding_window": None},
        tie_word_embeddings=False,
    ),
    "mistral3-ministral3": with_vision("mistral3", MINISTRAL3 | {"tie_word_embeddings": True}),
} | MIXTURES
# Those whose layers are not Llama's or GPT-2's, and those that have a vision tower too.
TEXT_FAMILIES = [
    "gemma2",
    "gemma3_text",
    "phi3",
    "granite",
    "olmo2",
    "olmo3",
    "smollm3",
    "ministral3",
]
VISION_FAMILIES = [name for name, config in FAMILIES.items() if "vision_config" in config]

# Large enough steps that a mistake shows, and a limit that most steps' norms pass.
RECIPE = {
    "train.global_batch": 4,
    "optimizer.lr": 2e-3,
    "optimizer.betas": [0.8, 0.95],
    "optimizer.eps": 1e-6,
    "optimizer.weight_decay": 0.1,
    "optimizer.clip_norm": 0.5,
    "schedule.type": "cosine",
    "schedule.warmup_steps": 2,
    "export.dtype": "fp32",
}


def resized(config, **sizes):
    """The same family with other sizes for its text model."""
    if "text_config" in config:
        return config | {"text_config": resized(config["text_config"], **sizes)}
    config = config | sizes
    if config.get("rope_parameters") == LONG_ROPE:  # which has a factor for each pair that rotates
        head = config["hidden_size"] // config["num_attention_heads"]
        pairs = range(int(head * config["partial_rotary_factor"]) // 2)
        factors = {key: LONG_ROPE[key] for key in ("short_factor", "long_factor")}
        config["rope_parameters"] = LONG_ROPE | {
            key: [values[pair % len(values)] for pair in pairs] for key, values in factors.items()
        }
    return config


def loader_of(config):
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def new_model(config):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config))  # it edits what it is given
    return loader_of(config).from_config(config)


def decays(name, parameter):
    return parameter.ndim > 1 and not name.endswith("bias")


def save_model(config, folder, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = new_model(config)
    with torch.no_grad():  # biases of 0 and gains of 1 would hide their own misuse
        for name, parameter in model.named_parameters():
            if not decays(name, parameter):
                parameter.add_(0.1 * torch.randn_like(parameter))
            if name.endswith("gate_up_proj_bias"):  # so that some reach gpt-oss's clamp
                parameter[:, :8] += torch.tensor([6.5, 6.5, 0.0, -6.5, 6.5, 0.0, -6.5, 6.5])
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):  # as large as GLM's, which bf16 would ruin
                buffer.normal_(30, 0.1)
    model.to(dtype).save_pretrained(folder, **options)
    return folder


def save_model_with(config, folder, name, index, value):
    file = save_model(config, folder) / "model.safetensors"
    weights = load_file(file)
    weights[name][index] = value
    save_file(weights, file)
    return folder


def load_model(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    # transformers' default attention leaves out the soft cap of the scores.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    model, problems = loader_of(config).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation=attention,
        experts_implementation="eager",  # the others take no odd sizes
        output_loading_info=True,
    )
    assert not problems["missing_keys"]
    assert not problems["mismatched_keys"]
    return model


def has_long_rope(model):
    return (getattr(model.config, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def loss_of(model, records):
    """The mean over all trained tokens of a padded batch: transformers' own loss."""
    if has_long_rope(model) and len(records) > 1:  # a batch would get its longest record's factors
        labels = [record.get("labels", record["input_ids"])[1:] for record in records]
        counts = [len(each) - each.count(-100) for each in labels]
        alone = [n * loss_of(model, [it]) for n, it in zip(counts, records, strict=True) if n]
        return sum(alone) / sum(counts)

    def padded(key, filler):
        rows = [torch.tensor(record.get(key, record["input_ids"])) for record in records]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)

    # Padding is on the right, so causal attention keeps it from the real tokens.
    return model(input_ids=padded("input_ids", 1), labels=padded("labels", -100)).loss


@dataclass
class Trained:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    losses: list
    norms: list
    rates: list


def train(folder, records, settings):
    return train_model(load_model(folder), records, settings)


def train_model(model, records, settings):
    size = settings["train.global_batch"]
    batches = [records[first : first + size] for first in range(0, len(records), size)]
    return optimize(model, batches, lambda batch: loss_of(model, batch), settings)


def optimize(model, batches, loss_of_batch, settings):
    model.train()
    named = list(model.named_parameters())
    groups = [
        {"params": [p for name, p in named if decays(name, p)]},
        {"params": [p for name, p in named if not decays(name, p)], "weight_decay": 0},
    ]
    kind = torch.optim.Adam if settings.get("optimizer.type") == "adam" else torch.optim.AdamW
    keys = ("lr", "betas", "eps", "weight_decay")
    optimizer = kind(groups, **{key: settings[f"optimizer.{key}"] for key in keys})
    name = settings["schedule.type"].replace("constant", "constant_with_warmup")
    schedule = transformers.get_scheduler(
        name, optimizer, settings["schedule.warmup_steps"], len(batches)
    )

    trained = Trained(model, optimizer, [], [], [])
    for batch in batches:
        loss = loss_of_batch(batch)
        loss.backward()
        limit = settings["optimizer.clip_norm"] or float("inf")
        trained.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        trained.losses.append(loss.item())
        trained.rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return trained


def complete_greedily(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count}
    if has_long_rope(model):  # a cache would hold keys that have the other factors
        options["use_cache"] = False
    return model.generate(ids, do_sample=False, **options)[0, len(prompt) :].tolist()


def forbid_repeats(folder):
    """Random weights often repeat one token, and would do so with a faulty cache too."""
    file = folder / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"no_repeat_ngram_size": 2}))


def assert_same_loss(model, reference, records):
    with torch.no_grad():
        losses = [loss_of(it.eval(), records).item() for it in (model, reference)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def assert_same_steps(run, trained):
    assert run.series("loss") == pytest.approx(trained.losses, abs=1e-4, rel=0)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=1e-4)
    assert run.series("lr") == pytest.approx(trained.rates, rel=1e-12)


def assert_matches(run, trained):
    assert_same_steps(run, trained)
    # Weights move by about 1e-2 in these runs.
    exported = load_model(run.output / "model").state_dict()
    torch.testing.assert_close(exported, trained.model.state_dict(), rtol=0, atol=2e-5)
