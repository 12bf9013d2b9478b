optimizer: adam
learning_rate: 0.01
loss_scale: 512
gradient_accumulation_count: 4
clip_norm: 1.0
weight_decay: 1.0e-4
