"""A checkpoint's tensors in the formats that other programs read."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path
from typing import Mapping

import numpy as np
import safetensors.numpy

from ipu_optim.training.errors import TrainingError
from ipu_optim.training.storage.files import make_folder, written_whole

Tensors = Mapping[str, np.ndarray]
SUFFIXES = (".safetensors", ".npz")


def write(path: Path, tensors: Tensors, step: int) -> None:
    """Write `.npz` or `.safetensors`, by the name's end. An earlier file stays until the new one is whole."""
    target = path.resolve()
    try:
        make_folder(target.parent)
        with written_whole(target) as partial:
            if path.suffix.lower() == ".npz":
                _write_npz(partial, tensors)
            else:
                partial.write_bytes(_as_safetensors(tensors, step))
    except OSError as error:
        raise TrainingError(f"{path} could not be written: {error.strerror}. Choose another place.") from error


def _write_npz(path: Path, tensors: Tensors) -> None:
    """`np.savez` takes names as keywords, so it could not store a weight that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in tensors.items():
            portable = {"bfloat16": "float32", "object": "S"}.get(value.dtype.name, value.dtype)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, value.astype(portable, copy=False), allow_pickle=False)


def _as_safetensors(tensors: Tensors, step: int) -> bytes:
    """The format has no tensors of text, so those go into the metadata."""
    texts = {name: value.tolist() for name, value in tensors.items() if value.dtype.kind in "SO"}
    metadata = {"format": "tf", "step": str(step)}  # Hugging Face's transformers insists on a format.
    if texts:
        metadata["strings"] = json.dumps(texts, default=lambda text: text.decode(errors="surrogateescape"))
    # safetensors ignores an array's strides.
    numbers = {name: np.asarray(x, order="C") for name, x in tensors.items() if name not in texts}
    try:
        return safetensors.numpy.save(numbers, metadata)
    except safetensors.SafetensorError as error:
        raise TrainingError(f"safetensors cannot hold these weights ({error}). Write an .npz file.") from error


def read(path: Path) -> dict[str, np.ndarray]:
    """Undo `write`. An `.npz` file has float32 in the place of bfloat16."""
    if path.suffix.lower() not in SUFFIXES:
        raise TrainingError(f"{path} is no {' or '.join(SUFFIXES)} file. Give one that ipu-optim export wrote.")
    try:
        if path.suffix.lower() == ".npz":
            with np.load(path, allow_pickle=False) as archive:
                return {name: x.astype(object) if x.dtype.kind == "S" else x for name, x in archive.items()}
        with safetensors.safe_open(str(path), "np") as file:
            texts = json.loads((file.metadata() or {}).get("strings", "{}"))
            as_bytes = np.vectorize(lambda text: text.encode(errors="surrogateescape"), [object])
            names = file.keys()
            return {**{name: file.get_tensor(name) for name in names}, **{k: as_bytes(v) for k, v in texts.items()}}
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise TrainingError(f"{path} cannot be read: {error}. Export or copy it again.") from error
