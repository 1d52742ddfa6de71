# Trains adapters on preference pairs.
# To go on from adapters that you have trained, add: lora.start_from=runs/lora/model model.path=null
model:
  path: Qwen/Qwen3-0.6B
lora: {}
objective:
  type: dpo
  beta: 0.1
data:
  train: hf:trl-lib/ultrafeedback_binarized
  eval: 0.01
  skip_bad_records: true  # such as a pair whose answers are the same
train:
  epochs: 1
  global_batch: 32
  eval_every: 0.1
optimizer:
  lr: 5e-6
schedule:
  type: cosine
  warmup_steps: 0.1
export:
  which: best
