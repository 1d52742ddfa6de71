# Goes on pretraining a base model on plain text, packed into full rows.
model:
  path: Qwen/Qwen3-0.6B-Base
data:
  train: hf:roneneldan/TinyStories@train[:10%]
  eval: 0.005
  sequence_length: 2048
train:
  epochs: 1
  global_batch: 64
  eval_every: 0.1
optimizer:
  lr: 5e-5
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule:
  type: cosine
  warmup_steps: 0.02
  min_lr: 5e-6
