# Rewards a model for the right final number of a word problem.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
objective:
  type: grpo
  reward: number
  group_size: 8
  max_new_tokens: 512
data:
  train: hf:openai/gsm8k:main
  eval: 0.02
train:
  steps: 300
  global_batch: 128
  eval_every: 0.1
optimizer:
  lr: 1e-6
export:
  which: best
