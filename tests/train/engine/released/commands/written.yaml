# Written by `trainwright train --write-config` (8b452007).
version: 1
model:
  name: base
  freeze:
  - layers
tokenizer:
  name: bytes
data:
  train:
  - path: text.jsonl
  holdout: 2.0
  seq_len: 16
batch:
  size: 4
duration: 8 steps
stop_every: 2
optimizer:
  lr: 0.05
