"""Tiny vision-language models with their own processors, and how transformers trains them."""

import io
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import oracle
from tiny_models import tiny_config

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
VOCABULARY = 320
QWEN_TOKENS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
QWEN_IDS = {
    "vision_start_token_id": 258,
    "vision_end_token_id": 259,
    "image_token_id": 260,
    "video_token_id": 261,
}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def byte_tokenizer(special, **names):
    """The special tokens have the ids from 256 on, and the first ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return transformers.TokenizersBackend(tokenizer_object=backend, eos_token=special[0], **names)


def text_config(kind, **more):
    sizes = {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "pad_token_id": None,
        "eos_token_id": 256,
    }
    return tiny_config(kind, **sizes, **more).to_dict()


def qwen(kind, template, maker, video, tower, **text):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1]} | text.pop(
        "rope", {}
    )
    config = {"model_type": kind, "vision_config": QWEN_TOWER | tower} | QWEN_IDS
    config["text_config"] = text_config(f"{kind}_text", rope_parameters=rope, **text)
    size = {"shortest_edge": 8 * 8, "longest_edge": 32 * 32}
    images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
    return config, maker(
        images, byte_tokenizer(QWEN_TOKENS), video(), chat_template=template_of(template)
    )


def gemma3():
    special = [
        "<end_of_turn>",
        "<start_of_turn>",
        "<bos>",
        "<start_of_image>",
        "<end_of_image>",
        "<image_soft_token>",
    ]
    names = dict(zip(("boi_token", "eoi_token", "image_token"), special[3:], strict=True))
    tokenizer = byte_tokenizer(special, bos_token="<bos>", extra_special_tokens=names)
    config = {
        "model_type": "gemma3",
        "text_config": text_config("gemma3_text"),
        "mm_tokens_per_image": 4,
    }
    config |= {
        "vision_config": TOWER | {"vision_use_head": False},
        "boi_token_index": 259,
        "eoi_token_index": 260,
        "image_token_index": 261,
    }
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    return config, transformers.Gemma3Processor(
        images, tokenizer, template_of("gemma3"), image_seq_length=4
    )


def smolvlm():
    special = [
        "<end_of_utterance>",
        "<|im_start|>",
        "<image>",
        "<fake_token_around_image>",
        "<global-img>",
    ]
    special += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    config = {"model_type": "smolvlm", "text_config": text_config("llama"), "vision_config": TOWER}
    config |= {"scale_factor": 2, "image_token_id": 258, "pad_token_id": None}
    images = transformers.SmolVLMImageProcessor(
        size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
    )
    parts = images, byte_tokenizer(special), transformers.SmolVLMVideoProcessor()
    return config, transformers.SmolVLMProcessor(*parts, 4, template_of("smolvlm"))


def template_of(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def qwen3(kind, template, tower, **text):
    makers = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
    return qwen(kind, template, *makers, tower | {"num_position_embeddings": 16}, **text)


KINDS = {
    "qwen3_vl": lambda: qwen3("qwen3_vl", "qwen3_vl", {"deepstack_visual_indexes": [0]}),
    "qwen3_5": lambda: qwen3(
        "qwen3_5",
        "qwen3_5_nothink",
        {},
        rope={"partial_rotary_factor": 1.0},
        partial_rotary_factor=1.0,
    ),
    "qwen2_5_vl": lambda: qwen(
        "qwen2_5_vl",
        "qwen2_5_vl",
        transformers.Qwen2_5_VLProcessor,
        transformers.Qwen2VLVideoProcessor,
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    "gemma3": gemma3,
    "smolvlm": smolvlm,
}


def save(kind, folder):
    """Returns its processor."""
    config, processor = KINDS[kind]()
    oracle.save_model(config, folder)
    processor.save_pretrained(folder)
    return transformers.AutoProcessor.from_pretrained(folder)


def picture(seed, width=24, height=16):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def question(text, images):
    parts = [{"type": "image", "image": it} for it in images] + [{"type": "text", "text": text}]
    return {"role": "user", "content": parts}


def answer(text):
    return {"role": "assistant", "content": [{"type": "text", "text": text}]}


def inputs_of(processor, messages, **options):
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def loss_of(model, processor, chats):
    """The last answer of each is trained, up to the token that ends it."""
    total = count = 0
    for chat in chats:
        inputs = inputs_of(processor, chat)
        ids = inputs["input_ids"][0]
        start = inputs_of(processor, chat[:-1], add_generation_prompt=True)["input_ids"].shape[1]
        end = (ids == processor.tokenizer.eos_token_id).nonzero()[-1] + 1
        logits = model(**inputs).logits[0]
        total = total + torch.nn.functional.cross_entropy(
            logits[start - 1 : end - 1], ids[start:end], reduction="sum"
        )
        count += end.item() - start
    return total / count
