# Trains adapters on a mixture of experts, with three chats for every worked sum.
model:
  path: Qwen/Qwen3-30B-A3B
lora:
  rank: 8
  alpha: 16
objective:
  router_loss: 0.001
data:
  train:
    - {name: chats, path: "hf:trl-lib/Capybara", weight: 3}
    - {name: sums, path: "hf:openai/gsm8k:main", weight: 1}
  eval: 0.02
train:
  epochs: 1
  global_batch: 64
  eval_every: 0.1
optimizer:
  lr: 1e-4
schedule:
  type: cosine
  warmup_steps: 0.03
