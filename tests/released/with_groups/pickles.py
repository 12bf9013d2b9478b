"""Pickles, which hold the paths of modules."""

import importlib
import pickle
from pathlib import PurePosixPath

import numpy as np

import ipu_optim
from tests.released.programs import Pickled, numbers
from tests.released.with_groups.loops import COSINE, FALLING


def with_a_users_optimizer_in_a_group():
    importlib.import_module("tests.released.users_optimizer")
    groups = [{"name": "all", "match": ".", "optimizer": "signum", "momentum": 0.5, "start_step": 1}]
    return ipu_optim.adamw(COSINE, groups=groups, skip_norm=100, weight_decay=FALLING, decoupled_decay=True)


class Results:
    """What `train` and `tune` return."""

    def store(self, path):
        from ipu_optim.training.loop import Result
        from ipu_optim.training.tuning import Best

        result = Result(8, {"w": [1.0, 2.0]}, {"loss": 0.5}, 4, 0.25)
        best = Best(0.125, {"learning_rate": 0.01}, {"optimizer": "adam", "beta1": 0.8}, PurePosixPath("trials/0"))
        path.write_bytes(pickle.dumps((result, best), protocol=4))

    def go_on(self, path):
        result, best = pickle.loads(path.read_bytes())
        of_result = result.step, np.array(result.weights["w"]), result.scores["loss"], result.best_step
        of_best = best.score, best.values["learning_rate"], best.config["beta1"], int(best.run_dir.name)
        return numbers(*of_result, result.best_score, *of_best)


PROGRAMS = {
    "groups.pickle": Pickled(with_a_users_optimizer_in_a_group),
    "newer_options.pickle": Pickled(
        lambda: ipu_optim.adafactor(
            COSINE,
            relative_step=True,
            momentum=FALLING,
            l2_regularization=0.01,
            loss_scale={"mode": "auto", "initial": 4},
            gradient_dtype="float16",
            gradient_accumulation_count=2,
        )
    ),
    "results.pickle": Results(),
}
