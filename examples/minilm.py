"""A BERT encoder in plain TensorFlow, with the weights and the tokenizer of a Hugging Face model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Sequence

import huggingface_hub
import numpy as np
import safetensors.numpy
import tensorflow as tf
import tokenizers

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def locate(model: str) -> Path:
    """Return the model's folder. A name that is no folder is downloaded from the hub, once."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(huggingface_hub.snapshot_download(model, allow_patterns=FILES))
        except Exception as error:  # The hub's client passes on the errors of whichever HTTP library it uses.
            raise OSError(f"{model} is not a folder, and could not be downloaded: {error}") from error
    missing = [name for name in FILES if not (folder / name).is_file()]
    if missing:
        raise OSError(f"{folder} lacks {', '.join(missing)}. Copy them from the model's page on the hub.")
    return folder


class Encoder:
    """Its variables have the file's names and shapes, so exported weights can go back into other frameworks."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        stored = safetensors.numpy.load_file(folder / "model.safetensors")
        if config.get("hidden_act") != "gelu" or "embeddings.LayerNorm.weight" not in stored:
            raise OSError(f"{folder} does not hold a bare BERT encoder. Choose a model of the family of {DEFAULT}.")
        self.width, self.depth = config["hidden_size"], config["num_hidden_layers"]
        self.heads, self.epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.weights = {
            name: tf.Variable(value.astype(np.float32), name=name)
            for name, value in stored.items()
            if name.startswith(("embeddings.", "encoder.")) and value.dtype.kind == "f"
        }

    def tokenize(self, texts: Sequence[str], length: int) -> np.ndarray:
        """Return a row of ids for each text, cut or padded with 0."""
        self.tokenizer.enable_truncation(length)
        self.tokenizer.enable_padding(length=length, pad_id=0)
        return np.array([each.ids for each in self.tokenizer.encode_batch(list(texts))], np.int32)

    def embed(self, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return a vector for each token, and a mask that is 0 at the padding."""
        words, positions, types = (
            self.weights[f"embeddings.{kind}_embeddings.weight"] for kind in ("word", "position", "token_type")
        )
        x = tf.gather(words, ids) + positions[: ids.shape[1]] + types[0]
        return self._normalize("embeddings", x), tf.cast(ids > 0, tf.float32)

    def layers(self, numbers: Sequence[int], x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        for name in (f"encoder.layer.{number}" for number in numbers):
            attended = self._dense(f"{name}.attention.output", self._attend(f"{name}.attention.self", x, mask))
            x = self._normalize(f"{name}.attention.output", x + attended)
            hidden = tf.nn.gelu(self._dense(f"{name}.intermediate", x))
            x = self._normalize(f"{name}.output", x + self._dense(f"{name}.output", hidden))
        return x

    def pool(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        """Return the mean over each text's tokens."""
        return tf.reduce_sum(x * mask[..., None], 1) / tf.reduce_sum(mask, 1, keepdims=True)

    def _attend(self, name: str, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        length, size = x.shape[1], self.width // self.heads
        query, key, value = (
            tf.transpose(tf.reshape(self._dense(name, x, part), [-1, length, self.heads, size]), [0, 2, 1, 3])
            for part in ("query", "key", "value")
        )
        scores = tf.matmul(query, key, transpose_b=True) * size**-0.5 + (mask[:, None, None] - 1) * 1e4
        return tf.reshape(tf.transpose(tf.nn.softmax(scores) @ value, [0, 2, 1, 3]), [-1, length, self.width])

    def _dense(self, name: str, x: tf.Tensor, part: str = "dense") -> tf.Tensor:
        matrix, bias = (self.weights[f"{name}.{part}.{kind}"] for kind in ("weight", "bias"))
        rows = tf.matmul(tf.reshape(x, [-1, x.shape[-1]]), matrix, transpose_b=True) + bias
        return tf.reshape(rows, [-1, x.shape[1], bias.shape[0]])

    def _normalize(self, name: str, x: tf.Tensor) -> tf.Tensor:
        scale, shift = (self.weights[f"{name}.LayerNorm.{kind}"] for kind in ("weight", "bias"))
        x -= tf.reduce_mean(x, -1, keepdims=True)
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + self.epsilon) * scale + shift
