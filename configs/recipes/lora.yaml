# Trains adapters on chats, and ends when they stop getting better.
model:
  path: Qwen/Qwen3-8B
lora:
  rank: 16
  alpha: 32
data:
  train: hf:trl-lib/Capybara
  eval: 0.02
train:
  epochs: 3
  global_batch: 32
  eval_every: 0.05
  patience: 4
optimizer:
  lr: 2e-4
schedule:
  type: cosine
  warmup_steps: 0.03
export:
  which: best
