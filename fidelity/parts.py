"""Which of Graphcore's files make up each row of the table. Paths start at the folder that holds the checkouts."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import NamedTuple

CHECKOUTS = ("tensorflow", "keras", "examples", "ipu_tensorflow_addons")
IPU = "tensorflow/tensorflow/python/ipu"
_KERAS = "keras/keras/ipu"
_MANUAL = "tensorflow/tensorflow/compiler/plugin/poplar/docs"
_FEATURES = "examples/tutorials/feature_examples/tensorflow2"
_TUTORIALS = "examples/tutorials/tutorials/tensorflow2"


class Part(NamedTuple):
    title: str
    commands: list[str]
    """Each is a pattern of files, and then any arguments for them."""
    is_tests: bool = True

    def files(self, sources: Path) -> dict[str, list[str]]:
        """Return each file with its arguments."""
        files = {}
        for pattern, *arguments in map(shlex.split, self.commands):
            found = sorted(sources.glob(pattern))
            if not found:
                raise SystemExit(f"{sources} has no {pattern}. It needs {', '.join(CHECKOUTS)}, each at SDK 3.4.")
            files.update({str(path.relative_to(sources)): arguments for path in found})
        return files


PARTS = {
    "keras": Part(
        "Keras: pipelines, their API, accumulation, replication, the data adapter, saving and loading",
        [
            f"{_KERAS}/*pipeline_test.py",
            f"{_KERAS}/*replication*_test.py",
            f"{_KERAS}/*save_restore_test.py",
            f"{_KERAS}/gradient_accumulation_test.py",
            f"{_KERAS}/extensions/*_pipeline_api_test.py",
            f"{_KERAS}/extensions/data_adapter_test.py",
            f"{_KERAS}/extensions/extensions_save_load_test.py",
        ],
    ),
    "pipeline": Part("`pipelining_test.py`", [f"{IPU}/tests/pipelining_test.py"]),
    "estimator": Part("The pipeline estimator", [f"{IPU}/tests/ipu_pipeline_estimator_test.py"]),
    "embeddings": Part(
        "Host embeddings and the iteration counter",
        [f"{IPU}/tests/host_embedding_lookup*_test.py", f"{IPU}/tests/iteration_counter_test.py"],
    ),
    "programs": Part(
        "Programs of the manuals, tutorials and examples",
        [
            f"{_KERAS}/docs/*.py",
            f"{_MANUAL}/*example.py",
            f"{_MANUAL}/*example[0-9].py",
            f"{_MANUAL}/*custom*.py",
            f"{_MANUAL}/ipu_estimator_example.py --training-steps 100",
            f"{_MANUAL}/ipu_pipeline_estimator_example.py --training-steps 100",
            "ipu_tensorflow_addons/docs/example*.py --epochs 1 --steps-per-epoch 32",
            "examples/tutorials/tech_notes_code/model_parallelism/tensorflow2_code/*pipelining*.py",
            "examples/tutorials/tech_notes_code/recompilation/tensorflow2/TF2_recompilation.py",
            "examples/tutorials/simple_applications/tensorflow2/mnist/mnist.py",
            f"{_TUTORIALS}/infeed_outfeed/completed_code/*.py",
            f"{_TUTORIALS}/keras/demo.py",
            f"{_TUTORIALS}/keras/demo_starting_point.py",
            f"{_TUTORIALS}/keras/completed_demos/*.py",
            f"{_TUTORIALS}/keras/completed_example/main.py --use-ipu --pipelining --batch-size 16",
            f"{_FEATURES}/inspecting_tensors/mnist.py --epochs 1 --steps-per-epoch 40",
            f"{_FEATURES}/ipu_estimator/cifar10*.py --epochs 1",
            f"{_FEATURES}/popdist/popdist_*.py",
            f"{_FEATURES}/recomputation_checkpoints/recompute_lstm.py --seq-len 4 --checkpoints 1",
            "examples/ai_for_simulation/abc_covid_19/tensorflow2/ABC_IPU.py -b 100 -s 1 -t 1e9",
            "examples/gnn/spektral/tensorflow2/qm9_ipu.py --epochs 1 --amount 256",
            "examples/gnn/message_passing/tensorflow2/run_training.py --generated_data --epochs 1",
            "examples/gnn/ogb_lsc_pcqm4mv2/tensorflow2/run_training.py --dataset.generated_data true --model.epochs 1",
            "examples/nlp/bert/tensorflow2/run_pretraining.py --config tests/pretrain_tiny_test.json "
            "--generated-dataset true --total-num-train-samples 48",
            "examples/vision/cnns/tensorflow2/train.py --config resnet8_test --synthetic-data host "
            "--dataset-path . --weight-updates-per-epoch 4",
            "examples/vision/efficientdet/tensorflow2/ipu_inference.py --model-name efficientdet-d0 --random-weights "
            "--micro-batch-size 1 --image-size 128 --num-repeats 2 --benchmark-repeats 1 --onchip-nms false",
            "examples/vision/neural_image_fields/tensorflow2/train_nif.py --input generated.png --epochs 1 "
            "--train-samples 2048 --disable-psnr",
            "examples/vision/unet_medical/tensorflow2/main.py --nb-ipus-per-replica 1 --infer --host-generated-data "
            "--gradient-accumulation-count 1 --steps-per-execution 1 --benchmark",
            f"{_TUTORIALS}/tensorboard/demo.py",
            f"{_FEATURES}/embeddings/imdb*.py",
            "examples/probability/adversarial_generalized_method_of_moments/tensorflow2/tf2_AdGMoM.py",
        ],
        is_tests=False,
    ),
}
