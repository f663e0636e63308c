model: {name: base, freeze: [layers]}
tokenizer: bytes
data: {train: text.jsonl, seq_len: 16, holdout: 0}
batch: 4
duration: 8 steps
optimizer: {lr: 0.05}
stop_every: 2
