"""What is refused of a transformers model before anything runs."""

import json

import pytest
import torch
import transformers

from sluice._engine import InputError
from sluice._language.image_reader import ImageReader
from sluice._language.model import LanguageModel
from sluice._pretrained import read_config

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LORA = {"rank": 2, "alpha": 2, "dropout": 0, "rslora": False, "targets": ["q_proj"], "tokens": []}


def model_of(kind, weights=None, **sizes):
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    return LanguageModel(config.to_json_string(), "config.json", weights)


def test_a_module_with_a_buffer_cannot_be_trained_beside_adapters():
    model = model_of("glm4_moe", num_key_value_heads=2, n_routed_experts=8)

    def blocks(*train_also):
        return model.blocks(json.dumps({"lora": LORA | {"train_also": train_also}, "frozen": []}))

    assert "base_model.model.model.norm.weight" in blocks("norm")
    with pytest.raises(InputError, match="e_score_correction_bias"):
        blocks("gate")


def test_lm_head_is_refused_where_the_head_has_another_name():
    with pytest.raises(InputError, match="names no parameter"):
        model_of("biogpt").blocks(json.dumps({"lora": None, "frozen": ["lm_head"]}))
    lora = LORA | {"train_also": ["lm_head"]}
    with pytest.raises(InputError, match="head is output_projection"):
        model_of("biogpt").blocks(json.dumps({"lora": lora, "frozen": []}))


def test_a_damaged_index_is_bad_input(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(InputError, match="no valid weight_map"):
        model_of("llama", tmp_path)


@pytest.mark.parametrize("text", ["{", "[]", '{"model_type": "none"}'])
def test_a_bad_config_is_named_once(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError) as raised:
        read_config(tmp_path / "config.json")
    assert str(raised.value).count(str(tmp_path)) == 1


def test_a_missing_processor_is_bad_input_when_reading_ahead(tmp_path):
    with pytest.raises(InputError, match="processor"):
        ImageReader(tmp_path, torch.device("cpu")).read_ahead(["an image"])
