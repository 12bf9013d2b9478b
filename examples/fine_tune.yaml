# These options are the head's. Each group takes its share of the rate, and waits for its step.
optimizer: adamw
learning_rate: {schedule: polynomial, initial: 0.04}
warmup: {fraction: 0.05}
weight_decay: 0.01
exclude_from_weight_decay: [bias, LayerNorm]
clip_norm: 1.0
gradient_accumulation_count: 8

# Layer-wise decay: each layer learns at 0.8 of the rate of the one above. Gradual unfreezing: the top goes first.
groups:
  - {name: layer5, match: 'layer\.5\.', learning_rate_scale: 0.005, start_step: 20}
  - {name: layer4, match: 'layer\.4\.', learning_rate_scale: 0.004, start_step: 24}
  - {name: layer3, match: 'layer\.3\.', learning_rate_scale: 0.0032, start_step: 28}
  - {name: layer2, match: 'layer\.2\.', learning_rate_scale: 0.0026, start_step: 32}
  - {name: layer1, match: 'layer\.1\.', learning_rate_scale: 0.002, start_step: 36}
  - {name: layer0, match: 'layer\.0\.', learning_rate_scale: 0.0016, start_step: 40}
  - {name: embeddings, match: '^embeddings', learning_rate_scale: 0.0013, start_step: 44}

task: {name: "fine_tune:task"}

trainer:
  train_steps: 150
  summary_interval: 30
  score: accuracy
  maximize: true
