"""Generated data in place of what Graphcore's tests and programs would download. Each call gives the same."""

from __future__ import annotations

import functools
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import wrapt

_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def install(examples: int) -> None:
    """Give MNIST and IMDB so many examples and CIFAR-10 an eighth, and refuse Python's sockets any other host."""
    import keras

    sys.addaudithook(_refuse_other_hosts)
    loaders = {
        "mnist": functools.partial(_images, examples, (28, 28), ()),
        "cifar10": functools.partial(_images, examples // 8, (32, 32, 3), (1,)),
        "imdb": functools.partial(_reviews, examples),
    }
    for name, loader in loaders.items():
        inner = [importlib.import_module(f"{each}.datasets.{name}") for each in ("keras", "tensorflow.python.keras")]
        for module in (*inner, getattr(tf.keras.datasets, name)):
            module.load_data = loader  # type: ignore[union-attr]
    resnet = importlib.import_module("keras.applications.resnet")
    untrained = resnet.ResNet50
    resnet.ResNet50 = lambda **options: untrained(**{**options, "weights": None})  # type: ignore[attr-defined]
    wrapt.register_post_import_hook(lambda qm9: setattr(qm9, "load_data", _molecules), "spektral.datasets.qm9")
    cifar10 = functools.partial(_as_tensorflow_dataset, loaders["cifar10"])
    wrapt.register_post_import_hook(lambda tfds: setattr(tfds, "load", cifar10), "tensorflow_datasets")
    picture = _images(1, (32, 32, 3), ())[0][0][0]
    Path("generated.png").write_bytes(tf.io.encode_png(picture).numpy())
    versions = types.SimpleNamespace(TENSORFLOW_VERSION=tf.__version__, KERAS_VERSION=keras.__version__)
    sys.modules["ipu_tensorflow_addons.util._dependency_versions"] = versions  # type: ignore[assignment]


def _refuse_other_hosts(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _LOOPBACK:
        raise PermissionError(f"These runs use no network, but this one asked for {host!r}.")


def _images(count: int, shape: tuple[int, ...], label_shape: tuple[int, ...]) -> Any:
    """Most pixels are black, as in MNIST."""
    random = np.random.RandomState(0)
    images = random.randint(256, size=(count, *shape), dtype="uint8")
    images[random.randint(8, size=images.shape, dtype="uint8") > 0] = 0
    labels = random.randint(10, size=(count, *label_shape), dtype="uint8")
    return (images, labels), (images, labels)


def _as_tensorflow_dataset(load: Any, name: str, split: str, **_: Any) -> Any:
    """Return a data set and its description, as `tensorflow_datasets.load` does."""
    (images, labels), _test = load()
    splits, label = {split: types.SimpleNamespace(num_examples=len(images))}, types.SimpleNamespace(num_classes=10)
    info = types.SimpleNamespace(splits=splits, features={"label": label}, supervised_keys=("image", "label"))
    return tf.data.Dataset.from_tensor_slices((images, labels.ravel().astype("int64"))), info


def _reviews(count: int, num_words: int) -> Any:
    random = np.random.RandomState(0)
    data = random.randint(num_words, size=(count, 80)), random.randint(2, size=count)
    return data, data


def _molecules(amount: int, **_: Any) -> Any:
    """Return graphs of 8 atoms as Spektral does: bonds, atomic numbers, kinds of bond, and heat capacities."""
    import pandas

    random = np.random.RandomState(0)
    kinds = np.triu(random.randint(4, size=(amount, 8, 8)) * (random.rand(amount, 8, 8) < 0.3), 1)
    kinds += kinds.transpose(0, 2, 1)
    atoms = random.choice([1, 6, 7, 8], size=(amount, 8, 1))
    heat = pandas.DataFrame({"cv": random.uniform(6, 40, amount)})
    return (kinds > 0) + np.eye(8), atoms, kinds[..., None], heat
