"""An LSTM learns 12AX, a test of working memory, with Nadam and Newbob.

    ipu-optim train examples/twelve_ax.yaml --run-dir runs/12ax

Symbols from 1 2 A B C X Y Z come one at a time. The answer is R for the X of "AX" if the last digit was 1, and for
the Y of "BY" if it was 2. It is L for all else. So the digit must be remembered across any number of letters.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_optim.training import Task

SYMBOLS = "12ABCXYZ"


def answers(sequence: str) -> list[bool]:
    """Say for each symbol whether the answer is R."""
    target, result = "", []
    for position, symbol in enumerate(sequence):
        target = {"1": "AX", "2": "BY"}.get(symbol, target)
        result.append(position > 0 and sequence[position - 1 : position + 1] == target)
    return result


def make_sequence(length: int, random: np.random.RandomState) -> str:
    """A digit and one to four pairs of letters, over and over. Half of the pairs are AX or BY."""
    sequence = ""
    while len(sequence) < length:
        sequence += "12"[random.randint(2)]
        for _ in range(random.randint(1, 5)):
            pair = "ABC"[random.randint(3)] + "XYZ"[random.randint(3)]
            sequence += ("AX", "BY", pair, pair)[random.randint(4)]
    return sequence[:length]


def make_examples(count: int, length: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.RandomState(seed)
    sequences = [make_sequence(length, random) for _ in range(count)]
    symbols = [[SYMBOLS.index(symbol) for symbol in sequence] for sequence in sequences]
    return np.array(symbols, np.int32), np.array([answers(sequence) for sequence in sequences], np.int32)


def task(units: int = 24, length: int = 20, batch_size: int = 16) -> Task:
    lstm = tf.keras.layers.LSTM(units, return_sequences=True, name="lstm")
    output = tf.keras.layers.Dense(2, name="output")

    def remember(symbols: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return lstm(tf.one_hot(symbols, len(SYMBOLS))), labels

    def answer(states: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = output(states)
        right = tf.equal(tf.argmax(logits, axis=-1, output_type=tf.int32), labels)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), tf.reduce_all(right, axis=1)

    return Task(
        stages=[remember, answer],
        train=make_examples(1280, length, seed=0),
        validation=make_examples(256, length, seed=1),
        batch_size=batch_size,
        outputs=("loss", "perfect_sequences"),
    )
