"""transformers' and PEFT's models from Python, beside plain PyTorch."""

import contextlib
import json

import peft
import pytest
import torch
import transformers
from plain import PLACEMENTS, Plain, assert_steps_match, make_steps, one_by_one, settings

import oracle
import sluice
from tiny_models import VOCABULARY, tiny_config

SEEN = {"image_size": 8, "patch_size": 4, "hidden_size": 12, "intermediate_size": 20}
SEEN |= {"num_hidden_layers": 2, "num_attention_heads": 2}
IMAGE_TOKEN = VOCABULARY - 1


def own_loss(model, batch):
    return model(**batch).loss


def words(step, rank, index):
    ids = torch.randint(5, IMAGE_TOKEN, (2, 7 + rank + index))
    return {"input_ids": ids, "labels": ids}


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 3}
    config = transformers.T5Config(
        vocab_size=VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config), words


def vit():
    def images(step, rank, index):
        return {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.randint(2, (3,))}

    # A bias of the keys has a gradient of mere rounding, which Adam would blow up.
    return transformers.ViTForImageClassification(
        transformers.ViTConfig(qkv_bias=False, **SEEN)
    ), images


def llava():
    def with_images_on_some_ranks(step, rank, index):
        batch = words(step, rank, index)
        if step == 0 or (step + rank + index) % 3 > 0:
            return batch
        ids = torch.cat([torch.full((2, 4), IMAGE_TOKEN), batch["input_ids"]], 1)
        return {
            "input_ids": ids,
            "labels": ids.masked_fill(ids == IMAGE_TOKEN, -100),
            "pixel_values": torch.randn(2, 3, 8, 8),
        }

    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SEEN),
        text_config=tiny_config("llama"),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.endswith("k_proj.bias"))
    return model, with_images_on_some_ranks


def causal(kind):
    return transformers.AutoModelForCausalLM.from_config(tiny_config(kind))


def with_lora(model, targets=("q_proj", "down_proj")):
    torch.manual_seed(2)
    config = peft.LoraConfig(
        r=3,
        target_modules=targets if isinstance(targets, str) else list(targets),
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)


def checkpointed(reentrant):
    model = causal("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model, words


MODELS = {
    "t5": t5,
    "vit": vit,
    "llava": llava,
    "lora": lambda: (with_lora(causal("llama")), words),
    "lora_on_experts": lambda: (with_lora(causal("qwen3_moe"), "all-linear"), words),
    "qwen3_5_moe": lambda: (causal("qwen3_5_moe_text"), words),
    "gemma4": lambda: (causal("gemma4_text"), words),
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_matches_pytorch(kind, placement, folder):
    torch.manual_seed(0)
    model, make_batch = MODELS[kind]()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings(placement, folder))
    backward = one_by_one if placement == "host" else sluice.backward
    assert_steps_match(model, optimizer, plain, own_loss, make_steps(make_batch, 3), backward)


def test_a_micro_batch_that_switches_the_model_does_not_switch_the_others():
    def towards_the_base(model, batch):
        with torch.no_grad(), model.disable_adapter():
            reference = model(**batch).logits
        return (model(**batch).logits - reference).square().mean()

    torch.manual_seed(0)
    model = with_lora(causal("llama"))
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings())
    assert_steps_match(model, optimizer, plain, towards_the_base, make_steps(words, 2))


def saved(model, folder, **options):
    if sluice.rank() == 0:
        model.save_pretrained(folder, **options)
    sluice.all_gather(None)
    return folder


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "nemotron_h", "t5", "llava"])
def test_from_pretrained_trains_and_exports_what_transformers_loads(kind, folder):
    torch.manual_seed(0)
    whole, make_batch = MODELS[kind]() if kind in MODELS else (causal(kind), words)
    base = saved(whole, folder / "base", max_shard_size="20KB")
    frozen = {name for name, it in whole.named_parameters() if not it.requires_grad}

    def freeze(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        return model

    plain = Plain(freeze(type(whole).from_pretrained(base).train()))
    model, optimizer = sluice.from_pretrained(base, settings("host"), prepare=freeze)
    assert_steps_match(model, optimizer, plain, own_loss, make_steps(make_batch, 2))
    sluice.export(model, folder / "tuned")
    exported, problems = type(whole).from_pretrained(folder / "tuned", output_loading_info=True)
    assert not any(problems.values())
    torch.testing.assert_close(
        dict(exported.state_dict()), sluice.state_dict(model), rtol=0, atol=0
    )
    stored = json.loads((base / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(oracle.load_file(folder / "tuned/model.safetensors")) == set(stored)


def test_adapters_on_a_base_that_is_never_whole_load_in_peft(folder):
    torch.manual_seed(0)
    base = saved(causal("llama"), folder / "base")
    plain = Plain(with_lora(oracle.load_model(base)).train())
    model, optimizer = sluice.from_pretrained(base, settings("host"), prepare=with_lora)
    assert_steps_match(model, optimizer, plain, own_loss, make_steps(words, 2))
    sluice.export(model, folder / "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    torch.testing.assert_close(dict(loaded.state_dict()), sluice.state_dict(model), rtol=0, atol=0)


def test_a_new_head_starts_afresh_and_alike_on_all_ranks(folder):
    base = saved(causal("llama"), folder / "base")
    torch.manual_seed(sluice.rank())
    classifier = transformers.AutoModelForSequenceClassification
    with pytest.warns(match="score.weight") if sluice.rank() == 0 else contextlib.nullcontext():
        model, _ = sluice.from_pretrained(base, settings(), model_class=classifier, num_labels=40)
    score = sluice.state_dict(model)["score.weight"]
    assert score.shape == (40, model.config.hidden_size)
    assert score.std().item() == pytest.approx(model.config.initializer_range, rel=0.1)
    assert len(score.unique()) > 0.99 * score.numel()


def test_adapters_for_a_new_task_train_its_head_too(folder):
    base = saved(causal("llama"), folder / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
    model, _ = sluice.from_pretrained(
        base,
        settings(),
        prepare=lambda it: peft.get_peft_model(it, config),
        attn_implementation="eager",
    )
    state = sluice.state_dict(model)
    torch.testing.assert_close(
        state["base_model.model.model.norm.modules_to_save.default.weight"],
        oracle.load_model(base).model.norm.weight.detach(),
    )
    with pytest.raises(sluice.InputError, match=r"has changed lm_head\.weight"):
        sluice.from_pretrained(
            base,
            settings(),
            prepare=lambda it: it if it.lm_head.weight.data.zero_() is not None else None,
        )
    pissa = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    with pytest.raises(sluice.InputError, match="not there yet"):
        sluice.from_pretrained(base, settings(), prepare=lambda it: peft.get_peft_model(it, pissa))


def test_an_adapters_export_has_the_embeddings_that_were_resized(folder):
    base = saved(causal("llama"), folder / "base")
    model = oracle.load_model(base)
    model.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    model, _ = sluice.shard(with_lora(model), settings())
    sluice.export(model, folder / "adapter")
    name = "base_model.model.model.embed_tokens.weight"
    exported = oracle.load_file(folder / "adapter/adapter_model.safetensors")
    assert torch.equal(exported[name], sluice.state_dict(model)[name])


def test_a_peft_models_micro_batches_go_through_each_layer_together():
    model, _ = sluice.shard(with_lora(causal("llama")), settings())
    hooks = model._sluice.hooks
    blocks, acquire = [], hooks._acquire
    hooks._acquire = lambda block: blocks.append(block) or acquire(block)
    sluice.backward(model, lambda it: own_loss(model, it), [words(0, 0, 0)] * 3)
    forward = blocks[: 3 * (max(blocks) + 1)]
    assert forward == sorted(forward)


def test_ranks_generate_different_lengths_from_the_shards():
    torch.manual_seed(0)
    whole = causal("llama").eval()
    prompt, count = [5, 6, 7 + sluice.rank()], 3 + 4 * sluice.rank()
    expected = oracle.complete_greedily(whole, prompt, count)
    model, _ = sluice.shard(whole, settings("host"))
    assert oracle.complete_greedily(model, prompt, count) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoConfig": "code.Config"}}, "never runs"),
        ({"intermediate_size": 40}, "belongs to it"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings to false"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
    ],
)
def test_a_folder_that_is_not_as_its_config_says_is_refused(change, message, tmp_path):
    torch.manual_seed(0)
    causal("llama").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(sluice.InputError, match=message):
        sluice.from_pretrained(tmp_path, settings())
