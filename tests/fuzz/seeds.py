"""seeds.py FOLDER: writes valid inputs, for each fuzzer to start from, into FOLDER/PARSER."""

import json
import struct
import sys
from pathlib import Path

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
OVERRIDES = [
    "train.epochs=1.5",
    "train.max_time=3h50m",
    "train.precision=fp16",
    "checkpoint.every=30m",
    'checkpoint={"resume": false, "allow_changes": ["optimizer.lr"]}',
    "memory.device_budget=1.5GiB",
    "memory.nvme_paths=/disk",
    "optimizer.betas=[0.9, 0.99]",
    "schedule.warmup_steps=0.1",
    "scaler.initial_scale=1024",
    "data.overlong=truncate",
    "data.eval=0.02",
    "lora.targets=q_proj,v_proj",
]
YAML = b"""# YAML
output: 2024
model: {path: "m", freeze: ['*a*', b]}
objective: &sampling
  top_k: 1_000
samples:
  <<: *sampling
  raw: yes
  prompts:
    - |
      two
      lines
optimizer.lr: 2e-5
lora:
"""


def config():
    yield YAML
    for folder in ("recipes", "bench"):
        yield from (path.read_bytes() for path in sorted((CONFIGS / folder).glob("*.json")))
        yield from (b"#\n" + path.read_bytes() for path in sorted(CONFIGS.glob(f"{folder}/*.yaml")))
    for override in OVERRIDES:
        yield f'\ufeff{{"model": {{"path": "m",}}, /* a */}} // b\0{override}'.encode()


def deepspeed():
    adam = {"lr": 1e-4, "betas": [0.9, 0.95], "adam_w_mode": False, "torch_adam": True}
    rates = {"warmup_num_steps": 5, "total_num_steps": "auto", "warmup_min_lr": 0}
    disk = {"device": "nvme", "nvme_path": "/disk", "pin_memory": True}
    for file in (
        {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": "auto"},
        {"fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 12}, "bf16": None},
        {"optimizer": {"type": "Adam", "params": adam}, "wandb": {"enabled": True}},
        {"scheduler": {"type": "WarmupDecayLR", "params": rates}},
        {"scheduler": {"type": "WarmupCosineLR", "params": {"cos_min_ratio": 0.1}}},
        {"zero_optimization": {"stage": 2, "cpu_offload": True, "offload_param": disk}},
        {"zero_config": {"offload_act": disk}, "aio_config": {"block_size": 8192}},
        {"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}},
    ):
        yield json.dumps(file).encode()


def manifest():
    whole = {
        "format": "sluice-checkpoint",
        "version": 1,
        "step": 3,
        "run": {"updates": 3, "scale": 0.5},
        "files": [{"name": name, "bytes": 64, "xxh3": "0" * 16} for name in ("a", "b/c")],
        "parameters": [
            {"name": "w", "unit": "u", "shape": [2, 3], "ranges": [[0, 0, 4], [1, 0, 2]]},
            {"name": "x", "unit": "u", "shape": [], "ranges": [[1, 2, 1]]},
        ],
    }
    yield json.dumps(whole, separators=(",", ":")).removesuffix("}").encode()


def safetensors():
    for dtype, width in {"F32": 4, "BF16": 2, "F16": 2, "I64": 8, "F8_E4M3": 1}.items():
        header = {
            "__metadata__": {"format": "pt"},
            "a": {"dtype": dtype, "shape": [2, 3], "data_offsets": [0, 6 * width]},
            "b": {"dtype": "U8", "shape": [], "data_offsets": [6 * width, 6 * width + 1]},
        }
        text = json.dumps(header).encode()
        yield struct.pack("<Q", len(text)) + text + bytes(range(6 * width + 1))


def token_file():
    """A plain record and a labelled one, in the layout that docs/formats.md gives."""
    for code, width, vocabulary in (("H", 2, 256), ("i", 4, 100_000)):
        ids = struct.pack(f"<3{code}", 1, 2, 3)
        data = ids + ids + struct.pack("<3i", -100, 2, 3)
        for version, layout in ((1, "<3qiI"), (2, "<3qiI8x")):
            sizes = (width, vocabulary, 2, 64 + len(data))
            header = struct.pack("<8s2I3q24x", b"SLUICETK", version, *sizes)
            entry = struct.Struct(layout).pack
            yield header + data + entry(64, 3, 1, 0, 0) + entry(64 + len(ids), 3, 2, 0, 2)


if __name__ == "__main__":
    for parser in (config, deepspeed, manifest, safetensors, token_file):
        folder = Path(sys.argv[1], parser.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(parser()):
            (folder / f"seed-{number}").write_bytes(seed)
