# Trains a vision-language model on chats with images, and leaves its vision tower as it is.
# It needs the `images` extra.
model:
  path: Qwen/Qwen3-VL-2B-Instruct
  freeze: [visual]
data:
  train: hf:trl-lib/llava-instruct-mix@train[:10%]
  eval: 0.01
train:
  epochs: 1
  global_batch: 32
  eval_every: 0.1
optimizer:
  lr: 1e-5
schedule:
  type: cosine
  warmup_steps: 0.03
