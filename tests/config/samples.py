"""A small config in each dialect."""

NATIVE = {
    "optimizer": "adamw",
    "beta2": 0.98,
    "learning_rate": {"schedule": "cosine", "initial": 0.001, "final": 1e-5},
    "warmup_steps": 100,
    "total_steps": 1100,
    "loss_scale": {"initial": 1024},
    "weight_decay": 0.1,
    "exclude_from_weight_decay": ["bias"],
    "moving_average": 0.99,
    "task": {"name": "digits", "model": {"width": 8}},
    "trainer": {"train_steps": 1100},
    "tune": {"trials": 3},
}
OPTIMIZER_CONFIG = {
    "optimizer": {"type": "adamw", "adamw": {"weight_decay_rate": 0.1, "gradient_clip_norm": 2}},
    "learning_rate": {"type": "cosine", "cosine": {"initial_learning_rate": 0.4, "decay_steps": 300}},
    "warmup": {"type": "linear", "linear": {"warmup_steps": 100}},
    "ema": {"average_decay": 0.9},
}
GARDEN = {
    "runtime": {"mixed_precision_dtype": "float16"},
    "trainer": {"train_steps": 300, "optimizer_config": OPTIMIZER_CONFIG},
}
CONFORMER = {
    "optimizer": "adaml",
    "lr": 2,
    "adim": 16,
    "warmup_steps": 4,
    "loss_scale": 512,
    "gradient_accumulation_count": 2,
}
BERT = {
    "task": "pretraining",
    "optimizer": "adamw",
    "base_learning_rate": 0.01,
    "lr_schedule": "polynomial_decay",
    "lr_power": [2, 0.5],
    "warmup": 0.1,
    "num_train_steps": 1000,
    "loss_scaling": 8,
    "micro_batch_size": 4,
    "gradient_accumulation_count": 2,
    "replicas": 2,
}
CNNS = {
    "model": "resnet",
    "dataset": "imagenet",
    "optimiser": "momentum",
    "micro_batch_size": 8,
    "gradient_accumulation_count": 4,
    "epochs": 10,
    "iterations": 1000,
    "warmup_epochs": 1,
    "learning_rate_schedule": "0.5,0.75",
}
DEEPMD = {
    "_comment": "Keys like this one are comments.",
    "learning_rate": {"type": "exp", "start_lr": 0.001, "stop_lr": 1e-5, "decay_steps": 500},
    "optimizer": {"type": "AdamW"},
    "training": {"numb_steps": 1000, "gradient_max_norm": 5},
}
RETURNN = {
    "learning_rate": 0.01,
    "optimizer": {"class": "nadam", "beta1": 0.8},
    "gradient_clip": 5,
    "learning_rate_control": "newbob_multi_epoch",
    "newbob_multi_num_epochs": 3,
    "learning_rates": [0.001],
    "num_epochs": 20,
}
CNNS_TF2 = {
    "dataset": "cifar10",
    "micro-batch-size": 25,
    "num-replicas": 2,
    "global-batch-size": 500,
    "num-epochs": 10,
    "precision": 32.32,
    "loss-scaling": 4,
    "optimizer-params": {"momentum": 0.5},
    "lr-schedule": "cosine",
    "lr-schedule-params": {"initial_learning_rate": 0.002, "epochs_to_total_decay": 9},
    "lr-warmup-params": {"warmup_mode": "shift", "warmup_epochs": 1},
}
BERT_TF2 = {
    "total_num_train_samples": 16000,
    "global_batch": {"replicas": 2, "micro_batch_size": 4, "grad_acc_steps_per_replica": 2},
    "optimizer_opts": {
        "name": "LAMB",
        "loss_scaling": 16,
        "weight_decay_rate": 0.01,
        "learning_rate": {"schedule_name": "up_down", "max_learning_rate": 0.004, "warmup_frac": 0.25},
    },
}
KERAS_RATE = {"class_name": "CosineDecay", "config": {"initial_learning_rate": 0.5, "decay_steps": 100}}
KERAS_ADAM = {"class_name": "Adam", "config": {"learning_rate": KERAS_RATE, "beta_1": 0.8, "clipnorm": 2}}
KERAS = {"class_name": "LossScaleOptimizer", "config": {"inner_optimizer": KERAS_ADAM, "initial_scale": 64}}
SAMPLES = {
    "keras": KERAS,
    "graphcore_cnns_tf2": CNNS_TF2,
    "graphcore_bert_tf2": BERT_TF2,
    "native": NATIVE,
    "model_garden": GARDEN,
    "graphcore_conformer": CONFORMER,
    "graphcore_bert": BERT,
    "graphcore_cnns": CNNS,
    "deepmd": DEEPMD,
    "returnn": RETURNN,
}
