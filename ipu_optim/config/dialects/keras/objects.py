"""The form in which Keras serializes any object: a `class_name`, and a `config` with its arguments."""

from __future__ import annotations

from typing import Any

from ipu_optim.config.document import lookup
from ipu_optim.config.section import Declaration, Section
from ipu_optim.schema import REQUIRED

_FORM: Declaration = {
    "class_name": (str, REQUIRED),
    "module": (str, ""),
    **dict.fromkeys(("config", "registered_name", "build_config", "shared_object_id"), (Any, None)),
}
_BOXES = ("__tuple__", "__tensor__", "__numpy__", "__ndarray__")


def settings_of(serialized: Section) -> Section:
    if "class_name" not in serialized:
        serialized.missing("class_name", "Give what keras.optimizers.serialize returns.")
    return serialized.declare(_FORM).check_closed().section("config").unpacked(_unboxed)


def is_stock(serialized: Section) -> bool:
    """Whether the class is Keras's own. A user's may have the same name, and compute something else."""
    if not serialized["module"] and serialized["registered_name"]:  # So Keras writes a class of the main script.
        return False
    return serialized["module"].partition(".")[0] in ("", "keras", "tf_keras", "tensorflow")


def _unboxed(value: Any) -> Any:
    """Keras writes a tuple, a tensor or an array as an object."""
    if isinstance(value, list):
        return list(map(_unboxed, value))
    if lookup(value, "class_name") not in _BOXES:
        return value
    inner = lookup(value, "config", "value")
    return _unboxed(lookup(value, "items") if inner is None else inner)
