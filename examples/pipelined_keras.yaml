optimizer: adamw
learning_rate: {schedule: cosine, initial: 0.01, decay_steps: 144}
weight_decay: 0.01
exclude_from_weight_decay: bias
loss_scale: 256
clip_norm: 1.0
