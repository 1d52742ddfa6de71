# Trains adapters on a large base, which is held in four bits.
model:
  path: Qwen/Qwen3-32B
  quantize: nf4
lora:
  rank: 16
  alpha: 32
data:
  train: hf:trl-lib/Capybara
  eval: 0.02
train:
  epochs: 1
  global_batch: 16
  eval_every: 0.1
optimizer:
  lr: 2e-4
schedule:
  type: cosine
  warmup_steps: 0.03
export:
  which: best
