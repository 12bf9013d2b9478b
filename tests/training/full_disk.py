"""Fill a small disk to many levels and train on it: `python -m tests.training.full_disk MOUNT_POINT ELSEWHERE`."""

import shutil
import sys
from pathlib import Path

from ipu_optim.training import TrainingError
from tests.training.tasks import assert_same_bits, run, saved_steps, stored

OPTIONS = {"ballast": 10_000}, {"checkpoint_interval": 2, "max_to_keep": 1, "summary_interval": 2}


def main(disk, elsewhere):
    run(disk / "run", 2, *OPTIONS)
    before, failures = stored(disk / "run"), []
    for pages in range(100):  # A page more each time, until a checkpoint fits.
        (disk / "filling").unlink(missing_ok=True)
        (disk / "filling").write_bytes(bytes(shutil.disk_usage(disk).free - pages * 4096))
        try:
            run(disk / "run", 4, *OPTIONS)
            break
        except (OSError, TrainingError) as error:
            failures.append(str(error))
        assert saved_steps(disk / "run") == [2]
        assert_same_bits(stored(disk / "run"), before)
    run(elsewhere, 4, *OPTIONS)
    assert_same_bits(stored(disk / "run"), stored(elsewhere))
    print("\n".join(failures))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
