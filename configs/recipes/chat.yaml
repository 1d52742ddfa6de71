# Trains all weights of a small model on chats.
model:
  path: Qwen/Qwen3-0.6B
data:
  train: hf:trl-lib/Capybara
  eval: 0.02
train:
  epochs: 1
  global_batch: 32
  eval_every: 0.1
optimizer:
  lr: 2e-5
schedule:
  type: cosine
  warmup_steps: 0.03
export:
  which: best
