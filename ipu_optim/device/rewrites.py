"""What to write in place of an op or a dtype that an IPU lacks."""

from __future__ import annotations

import re

_ON_THE_HOST = "Do this in the dataset, or outside the compiled program"
_FOR_STRINGS = f"{_ON_THE_HOST}, and pass int32 ids."
_FOR_COMPLEX = "Keep real and imaginary parts in two float tensors. A Fourier transform is then a matrix product."
FOR_GENERATORS = "Use tf.random.normal, tf.random.uniform or their stateless forms, and no tf.random.Generator."

_BY_OP = {
    "Where": "tf.boolean_mask, x[mask] and tf.where(mask) make it. Keep the shape and use the mask, as in "
    "tf.where(mask, x, 0); for a mean, divide that sum by the mask's.",
    "Unique.*": "Count into a fixed size with tf.math.unsorted_segment_sum, or sort and mask the repeats.",
    "(Eager)?PyFunc.*": f"{_ON_THE_HOST}, or write the Python function with TensorFlow's ops.",
    "Print.*|StringFormat": "Use ipu.internal_ops.print_tensor, or an outfeed queue.",
    ".*Summary.*": "Send the value through an outfeed queue, and write the summary on the host.",
    "(Sparse)?Segment.*": "Use tf.math.unsorted_segment_sum, or one of its relatives, with a constant num_segments.",
    ".*Bincount|HistogramFixedWidth": "Sum tf.one_hot(ids, size), or use tf.math.unsorted_segment_sum.",
    ".*FFT.*|Complex.*|Real|Imag|Angle|Conj": _FOR_COMPLEX,
    ".*String.*|.*Regex.*|.*Table.*|Substr|ReduceJoin|Unicode.*": _FOR_STRINGS,
    "ResourceSparseApply.*": "Make the gradient dense with tf.convert_to_tensor, as ipu_optim's optimizers do.",
    ".*Sparse.*|Ragged.*|.*SetOperation": "Pad to a dense tensor in the dataset, and use a mask.",
    "ResourceGatherNd": "Read the variable first, as in tf.gather_nd(variable.read_value(), indices).",
    "ResizeNearestNeighborGrad": "Upsample with tf.repeat, or resize with the method 'bilinear'.",
    "Resize.*|ScaleAndTranslate.*": "Resize with the method 'bilinear', and without antialias.",
    "CTC.*": "Use Graphcore's CTC ops, or tf.nn.ctc_loss with dense labels.",
    "NonMaxSuppression.*": "Use tf.image.non_max_suppression_padded, or suppress on the host.",
    "TensorListResize": "Give the TensorArray a constant size, and leave dynamic_size out.",
    "EuclideanNorm": "Use tf.norm.",
}
_BY_DTYPE = {
    "float64": "Use float32. NumPy's arrays and Python's division of int32 tensors give float64, so cast those first.",
    "bfloat16": "Use float16, with a loss scale, or float32.",
    "u?int8": "Cast to int32 or to a float first.",
    "uint(32|64)": f"Use int32. If these are random numbers: {FOR_GENERATORS}",
    "complex.*": _FOR_COMPLEX,
    "string": _FOR_STRINGS,
}


def for_op(op: str) -> str:
    return _first_match(_BY_OP, op) or f"{_ON_THE_HOST}."


def for_dtype(dtype: str) -> str:
    return _first_match(_BY_DTYPE, dtype) or "Use int32, float16 or float32."


def _first_match(texts: dict[str, str], name: str) -> str | None:
    return next((text for pattern, text in texts.items() if re.fullmatch(pattern, name)), None)
