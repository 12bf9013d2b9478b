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
SAMPLES = {
    "native": NATIVE,
    "model_garden": GARDEN,
    "graphcore_conformer": CONFORMER,
    "graphcore_bert": BERT,
    "graphcore_cnns": CNNS,
    "deepmd": DEEPMD,
    "returnn": RETURNN,
}
