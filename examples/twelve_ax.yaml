optimizer: nadam
learning_rate: 0.03
clip_norm: 1.0
gradient_accumulation_count: 4

task: twelve_ax:task

trainer:
  epochs: 12
  newbob:
    mode: relative
    threshold: -0.3  # Lower the rate when an epoch no longer takes a good part off the loss.
    decay: 0.7
