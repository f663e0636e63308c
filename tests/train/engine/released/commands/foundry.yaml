max_seq_len: 16
model: {name: hf_causal_lm, pretrained_model_name_or_path: base, pretrained: true}
tokenizer: {name: base}
train_loader:
  name: text
  dataset: {local: tokens, shuffle: true}
optimizer: {name: decoupled_adamw, lr: 0.05, weight_decay: 1.0e-4}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba, alpha_f: 0.1}
max_duration: 8ba
global_train_batch_size: 4
precision: fp32
