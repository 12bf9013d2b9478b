"""Fine-tune MiniLM in four stages to tell which module of Python's library a docstring comes from.

Layer-wise decay and gradual unfreezing are set in fine_tune.yaml alone. This script trains that config three ways, and
prints the accuracy on held-out docstrings and the size of the optimizer's state. For one run that can be resumed:

    ipu-optim train examples/fine_tune.yaml --run-dir runs/minilm
    ipu-optim export runs/minilm --output minilm.safetensors
"""

from __future__ import annotations

import argparse
import ast
import json
import math
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Iterator

import minilm
import numpy as np
import tensorflow as tf

from ipu_optim import ConfigError
from ipu_optim.training import Task, TrainingError, train

MODULES = (
    *("_pydecimal", "asyncio", "email", "http", "importlib", "inspect", "ipaddress", "logging"),
    *("mailbox", "multiprocessing", "pathlib", "pydoc", "tarfile", "unittest", "urllib", "xml"),
)
RUNS = {
    "head": ["groups=null", "var_list=^head", "exclude_from_weight_decay=bias"],
    "adamw": ["optimizer=adamw"],
    "adafactor": ["optimizer=adafactor", "multiply_by_parameter_scale=false"],  # So that AdamW's rates carry over.
}


def summaries(module: str) -> Iterator[str]:
    """Yield the first paragraph of each docstring of a class or a function."""
    path = Path(sysconfig.get_path("stdlib")) / module
    for file in sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]:
        if "test" not in file.relative_to(path.parent).parts:
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)):
                    yield (ast.get_docstring(node) or "").split("\n\n")[0]


def load_examples(encoder: minilm.Encoder, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return shuffled tokens and labels. No two rows are equal, so nothing that is held out is also trained on."""
    texts, labels = zip(*((text, label) for label, name in enumerate(MODULES) for text in summaries(name) if text))
    ids, first = np.unique(encoder.tokenize(texts, length), axis=0, return_index=True)
    order = np.random.RandomState(0).permutation(len(ids))
    return ids[order], np.array(labels, np.int32)[first[order]]


def task(model: str = minilm.DEFAULT, length: int = 24, batch_size: int = 4, held_out: int = 512) -> Task:
    encoder = minilm.Encoder(minilm.locate(model))
    kernel = tf.Variable(tf.zeros([encoder.width, len(MODULES)]), name="head.weight")
    bias = tf.Variable(tf.zeros([len(MODULES)]), name="head.bias")
    # Half of MiniLM's parameters are in the embeddings, so those get a stage to themselves.
    lower, middle, upper = (part.tolist() for part in np.array_split(range(encoder.depth), 3))

    def classify(x: tf.Tensor, mask: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = encoder.pool(encoder.layers(upper, x, mask), mask) @ kernel + bias
        right = tf.equal(tf.argmax(logits, -1, output_type=tf.int32), labels)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits), right

    ids, labels = load_examples(encoder, length)
    return Task(
        stages=[
            lambda ids, labels: (*encoder.embed(ids), labels),
            lambda x, mask, labels: (encoder.layers(lower, x, mask), mask, labels),
            lambda x, mask, labels: (encoder.layers(middle, x, mask), mask, labels),
            classify,
        ],
        train=(ids[held_out:], labels[held_out:]),
        validation=(ids[:held_out], labels[:held_out]),
        batch_size=batch_size,
        outputs=("loss", "accuracy"),
    )


def state_bytes(run_dir: Path) -> int:
    """Count the optimizer's slots in a run's last checkpoint."""
    reader = tf.train.load_checkpoint(str(max(run_dir.glob("checkpoints/step-*")) / "state"))
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    return sum(math.prod(shapes[key]) * dtypes[key].size for key in shapes if key.startswith("slots/"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--model", help=f"a name on the Hugging Face hub, or a folder (default: {minilm.DEFAULT})")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, help="in place of the config's")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the config")
    arguments = parser.parse_args()
    common = [*arguments.set, *([f"task.model={json.dumps(arguments.model)}"] if arguments.model else [])]

    table = [f"{'run':10} {'held-out accuracy':>18} {'state':>10}"]
    for name in arguments.runs:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = train(arguments.config, run_dir=folder, steps=arguments.steps, settings=common + RUNS[name])
            except (ConfigError, OSError, TrainingError) as error:
                sys.exit(f"Error: {error}")
            table.append(f"{name:10} {result.scores['accuracy']:18.1%} {state_bytes(Path(folder)) / 1e6:7.2f} MB")
    print("", *table, sep="\n")


if __name__ == "__main__":
    main()
