"""Train a small character-level transformer in a four-stage pipeline, in float16 and in float32.

The text is Python's own reference manual, one line to a sequence. Lines differ in length, so each micro-batch
reports its number of tokens as its weight, and an update is the exact mean over tokens.

float16 has master weights and a dynamic scale. pure-float16 has float16 weights and accumulators only, and relies on
stochastic rounding; pure-float16-nearest shows what happens without that.
"""

from __future__ import annotations

import argparse
import pydoc_data.topics
from typing import Any, Callable

import numpy as np
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu

LENGTH, WIDTH, HEADS, CHARACTERS = 32, 32, 2, 128
MICRO_BATCH, MICRO_BATCHES, UPDATES_PER_CALL = 8, 8, 10
PADDING, START = 0, 1
PURE = {"gradient_dtype": "float16", "loss_scale": "auto", "master_weights": False}
RECIPES: dict[str, dict[str, Any]] = {
    "float32": {},
    # The scale multiplies a sum over tokens, so it starts lower than it would for a mean.
    "float16": {"master_weights": True, "loss_scale": {"initial": 2**8, "growth_interval": 50}},
    "pure-float16": PURE,
    "pure-float16-nearest": PURE,
}


def load_lines() -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct beginnings of the manual's lines as padded codes, for training and for validation."""
    texts = pydoc_data.topics.topics.values()
    lines = sorted({line.strip()[:LENGTH] for text in texts for line in text.splitlines()} - {""})
    codes = np.full((len(lines), LENGTH + 1), PADDING, np.int32)
    for row, line in zip(codes, lines):
        row[: len(line) + 1] = [START, *line.encode("ascii", "replace")]
    np.random.RandomState(0).shuffle(codes)
    return codes[512:], codes[:512]


class Transformer:
    """Two blocks with weights and activations in `dtype`. Normalization, softmax and the loss are float32."""

    def __init__(self, dtype: tf.DType) -> None:
        self.dtype, self.random = dtype, np.random.RandomState(1)
        self.characters = self.weight("embedding/characters", CHARACTERS, WIDTH)
        self.positions = self.weight("embedding/positions", LENGTH, WIDTH)
        shapes = {
            "qkv": (WIDTH, 3 * WIDTH),
            "out": (WIDTH, WIDTH),
            "up": (WIDTH, 2 * WIDTH),
            "down": (2 * WIDTH, WIDTH),
        }
        self.blocks = [{name: self.weight(f"block{i}/{name}", *shapes[name]) for name in shapes} for i in range(2)]
        self.head = self.weight("head", WIDTH, CHARACTERS)

    def weight(self, name: str, rows: int, columns: int) -> tf.Variable:
        deviation = 0.5 if name.startswith("embedding") else 0.5 * rows**-0.5
        return tf.Variable(tf.cast(self.random.randn(rows, columns) * deviation, self.dtype), name=name)

    def stages(self) -> list[Callable[..., Any]]:
        return [
            lambda codes: (tf.gather(self.characters, codes[:, :-1]) + self.positions, codes[:, 1:]),
            lambda x, targets: (self.block(x, self.blocks[0]), targets),
            lambda x, targets: (self.block(x, self.blocks[1]), targets),
            self.loss_and_tokens,
        ]

    def block(self, x: tf.Tensor, weights: dict[str, tf.Variable]) -> tf.Tensor:
        heads = tf.reshape(tf.matmul(self.normalize(x), weights["qkv"]), [-1, LENGTH, 3, HEADS, WIDTH // HEADS])
        query, key, value = tf.unstack(tf.transpose(heads, [2, 0, 3, 1, 4]))
        scores = tf.cast(tf.matmul(query, key, transpose_b=True), tf.float32) * (WIDTH // HEADS) ** -0.5
        attention = tf.nn.softmax(scores + np.triu(np.full((LENGTH, LENGTH), -1e9, np.float32), 1))
        mixed = tf.transpose(tf.matmul(tf.cast(attention, self.dtype), value), [0, 2, 1, 3])
        x += tf.matmul(tf.reshape(mixed, [-1, LENGTH, WIDTH]), weights["out"])
        return x + tf.matmul(tf.nn.relu(tf.matmul(self.normalize(x), weights["up"])), weights["down"])

    def normalize(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)
        return tf.cast(x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6), self.dtype)

    def loss_and_tokens(self, x: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = tf.cast(tf.matmul(self.normalize(x), self.head), tf.float32)
        mask = tf.cast(tf.not_equal(targets, PADDING), tf.float32)
        tokens = tf.reduce_sum(mask)
        return tf.reduce_sum(mask * tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)) / tokens, tokens

    def loss(self, codes: np.ndarray) -> float:
        values: Any = (tf.constant(codes),)
        for stage in self.stages():
            values = stage(*values)
        return float(values[0])


def configure(precision: str) -> None:
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 4
    if precision == "float16":
        ipu_optim.expose_overflow(config)
    if precision == "pure-float16":
        config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.ON
    config.configure_ipu_system()
    ipu.utils.reset_ipu_seed(0)


def train(precision: str, updates: int) -> float:
    """Return the validation loss per token after training."""
    configure(precision)
    function = ipu_optim.adamw(
        learning_rate={"schedule": "cosine", "initial": 0.01, "decay_steps": updates - updates // 10},
        warmup_steps=updates // 10,
        outputs=("loss", "weight"),
        gradient_accumulation_count=MICRO_BATCHES,
        clip_norm=1.0,
        weight_decay=0.01,
        exclude_from_weight_decay="embedding",
        **RECIPES[precision],
    )
    training, validation = load_lines()
    batches = tf.data.Dataset.from_tensor_slices(training).shuffle(len(training), seed=0).repeat()
    strategy = ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        model = Transformer(tf.float32 if precision == "float32" else tf.float16)
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(batches.batch(MICRO_BATCH, drop_remainder=True))
        infeed.initializer  # noqa: B018 (reading it starts the queue)
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        @tf.function(jit_compile=True)
        def run() -> None:
            queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
            ipu.pipelining_ops.pipeline(
                model.stages(), repeat_count=UPDATES_PER_CALL, **queues, **function.pipeline_kwargs
            )

        for done in range(UPDATES_PER_CALL, updates + 1, UPDATES_PER_CALL):
            strategy.run(run)
            losses, tokens = outfeed.dequeue()
            if done % 100 == 0 or done == updates:
                scale, skipped = (function.metrics[name].numpy() for name in ("loss_scale", "skipped_steps"))
                loss = np.average(losses, weights=tokens)
                print(f"{precision} update {done:4}: loss {loss:.3f}, loss scale {scale:g}, {skipped} skipped")
    return model.loss(validation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--updates", type=int, default=600, help=f"a multiple of {UPDATES_PER_CALL}")
    parser.add_argument("--precision", nargs="+", choices=RECIPES, default=["float32", "float16"])
    arguments = parser.parse_args()
    if arguments.updates <= 0 or arguments.updates % UPDATES_PER_CALL:
        parser.error(f"--updates must be a positive multiple of {UPDATES_PER_CALL}")

    losses = {precision: train(precision, arguments.updates) for precision in arguments.precision}
    for precision, loss in losses.items():
        compared = "float32" in losses and precision != "float32"
        print(f"{precision} validation loss: {loss:.4f}", f"({loss / losses['float32'] - 1:+.2%})" if compared else "")


if __name__ == "__main__":
    main()
