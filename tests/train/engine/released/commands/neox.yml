num-layers: 1
hidden-size: 4
num-attention-heads: 1
seq-length: 16
max-position-embeddings: 16
pos-emb: rotary
tokenizer-type: CharLevelTokenizer
optimizer: {type: Adam, params: {lr: 0.05}}
train_micro_batch_size_per_gpu: 3
train-iters: 8
data-path: megatron/text_text_document
split: 10,2,0
