"""Quantized models as they are published, made and expanded by each format's own library."""

import json
import shutil
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file

import oracle
from harness import weights_in

SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 4, "initializer_range": 0.03}
DENSE = oracle.FAMILIES["qwen2"] | SIZES | {"use_sliding_window": False}
MIXTURE = oracle.MIXTURES["qwen3_moe"] | SIZES | {"moe_intermediate_size": 128}
GPT_OSS = oracle.MIXTURES["gpt_oss"] | SIZES | {"hidden_size": 96, "intermediate_size": 160}


def nf4(name, matrix, **options):
    """Like the next: the tensors of the files, and the values that those stand for."""
    from bitsandbytes import functional

    with torch.compiler.set_stance("force_eager"):  # or it runs a C++ compiler for each shape
        codes, state = functional.quantize_4bit(matrix, quant_type="nf4", **options)
        values = functional.dequantize_4bit(codes, state)
    parts = {f"{name}.{key}": it for key, it in state.as_dict(packed=True).items()}
    return parts | {name: codes}, values


def fp8(name, matrix, block=(128, 128)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = SimpleNamespace(weight_block_size=block, scale_fmt="float")
    quantizer = SimpleNamespace(quantization_config=settings)
    parts = Fp8Quantize(quantizer).convert({name: matrix})
    given = {"weight$": parts[name], "weight_scale_inv": parts[f"{name}_scale_inv"]}
    values = Fp8Dequantize(quantizer).convert(given)["weight"]
    if block is None:  # as Mistral's are
        parts[f"{name}_scale_inv"] = parts[f"{name}_scale_inv"].reshape([])
        parts[name.replace(".weight", ".activation_scale")] = torch.ones([])
    return parts, values


def mxfp4(name, matrices):
    """transformers can only expand it without a GPU, so the codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = matrices.shape
    codes = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(117, 123, codes.shape[:-1], dtype=torch.uint8)
    values = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    return {f"{name}_blocks": codes, f"{name}_scales": scales}, values


CONFIGS = {
    nf4: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4").to_dict(),
    fp8: {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    mxfp4: {"quant_method": "mxfp4"},
}


def save(config, folder, method, skipped="nothing", **options):
    """Returns three folders: the model, that quantized, and that expanded again."""
    plain = oracle.save_model(config, folder / "plain")
    stored, values = {}, weights_in(plain)
    for name, tensor in values.items():
        is_taken = tensor.ndim == 3 if method is mxfp4 else name.endswith("_proj.weight")
        stored[name] = tensor
        if is_taken and skipped not in name:
            parts, values[name] = method(name, stored.pop(name), **options)
            stored |= parts
    quantized, expanded = (shutil.copytree(plain, folder / it) for it in ("quantized", "expanded"))
    save_file(stored, quantized / "model.safetensors")
    save_file(values, expanded / "model.safetensors")
    described = json.loads((plain / "config.json").read_text())
    described["quantization_config"] = CONFIGS[method]
    (quantized / "config.json").write_text(json.dumps(described))
    return plain, quantized, expanded
