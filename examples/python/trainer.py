"""A Trainer script that runs on Sluice. Only the import of Trainer differs from the plain one.

It teaches a tiny Llama to count, and writes to runs/trainer. Run it alone, or on several ranks:

    python examples/python/trainer.py
    torchrun --standalone --nproc-per-node 2 examples/python/trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

from sluice.transformers import Trainer

NUMBERS = 64


def counting(rows: int) -> list[dict[str, torch.Tensor]]:
    ids = (torch.randint(NUMBERS, (rows, 1)) + torch.arange(16)) % NUMBERS
    return [{"input_ids": row, "labels": row} for row in ids]


set_seed(0)
config = LlamaConfig(
    vocab_size=NUMBERS,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
)
args = TrainingArguments(
    output_dir="runs/trainer",
    max_steps=30,
    learning_rate=1e-2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    logging_steps=10,
    eval_strategy="steps",
    save_steps=10,
    save_total_limit=2,
    load_best_model_at_end=True,
    disable_tqdm=True,
    use_cpu=not torch.cuda.is_available(),
)
trainer = Trainer(
    model=LlamaForCausalLM(config),
    args=args,
    train_dataset=counting(512),
    eval_dataset=counting(32),
)
trainer.train()
trainer.save_model()
