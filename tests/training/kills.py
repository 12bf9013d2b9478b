"""Train once without a break, and once with SIGKILL at random moments: `python -m tests.training.kills DIR KILLS`.

Each run is a fork of this process, which has imported TensorFlow but never uses it.
"""

import multiprocessing
import random
import sys
import time
from pathlib import Path

from ipu_optim.training import train
from tests.training.tasks import everything, saved_steps

STEPS_PER_KILL = 60


def start(folder, steps):
    config = everything(checkpoint_interval=4, summary_interval=2, max_to_keep=2)
    options = {"run_dir": folder, "steps": steps, "settings": ["task.ballast=300000"], "quiet": True}
    process = multiprocessing.get_context("fork").Process(target=train, args=[config], kwargs=options)
    process.start()
    return process


def wait_for(condition, process):
    while not condition():
        assert process.is_alive(), "The run ended before it was killed."
        time.sleep(0.0002)


def kill_once(folder, steps, moment, chance):
    goal = max(saved_steps(folder), default=0) + chance.randrange(4, 20)
    process = start(folder, steps)

    def saving():
        return any(
            int(p.name[-8:]) > max(saved_steps(folder), default=0) for p in folder.glob("checkpoints/.partial-*")
        )

    if moment == "start":
        time.sleep(chance.uniform(0, 1))
    else:
        wait_for(lambda: max(saved_steps(folder), default=0) >= goal, process)
        wait_for(saving, process) if moment == "save" else time.sleep(chance.uniform(0, 0.02))
    process.kill()
    process.join()
    assert process.exitcode == -9
    print("killed after step", max(saved_steps(folder), default=0), "during a save" if saving() else "", flush=True)


def main(folder, kills):
    chance, steps = random.Random(0), STEPS_PER_KILL * kills
    for number in range(kills):
        kill_once(folder / "broken", steps, "start" if number == 0 else ("save", "any", "save")[number % 3], chance)
    for name in "broken", "whole":
        process = start(folder / name, steps)
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
