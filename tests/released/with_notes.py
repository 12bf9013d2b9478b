"""The programs behind `format-1-with-notes`, which version 0.4 stored.

Keras's files now name their weights and their algorithm, and count frozen weights too. A group's weights share scalars.
"""

from tests.released.with_groups import keras_models, loops

_GROUP = {"name": "adam", "groups": [{"match": "^[ab]", "start_step": 1}], "dtype": "float16"}
PORTABLE = {f"shared_group.{kind}": loops.Loop(kind == "saver", **_GROUP) for kind in ("checkpoint", "saver")}
OWN = {
    name: program
    for name, program in keras_models.PROGRAMS.items()
    if name.startswith(("keras_frozen.", "keras_schedule_free."))
}
