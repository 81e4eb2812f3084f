"""Draws weights in which every part of a model has a visible effect on its output.

With the usual deviation of 0.02, attention is nearly uniform, and a loader can get most of a model wrong unnoticed.
Each tensor is seeded by its name, so that two models share the tensors that they both have.
"""

import re
import zlib

import numpy as np

from pytest_ckptguard.formats.tensor import Array, Shape, dtype_named

EMBEDDING_FAN_IN = 4  # an embedding then weighs about as much as what each layer adds to it
_VECTOR_NAME = re.compile(r"bias|norm[^.]*\.\w+$", re.IGNORECASE)
_SCORE_BIAS = re.compile(r"(^|[._])(w?[qk]|query|key)(_proj|_lin)?[._]bias$")
_SMALLEST_HALF = 2.0**-14


def is_matrix(name: str, shape: Shape) -> bool:
    """Tell whether a tensor multiplies its input as a matrix, and is no bias or scale for each head or expert."""
    return sum(size > 1 for size in shape) > 1 and not _VECTOR_NAME.search(name)


def drawn_matrix(name: str, shape: Shape, fan_in: float) -> Array:
    """Return random values that keep the size of their input."""
    return in_16_bits(generator_for(name).standard_normal(shape, np.float32) / np.float32(fan_in**0.5))


def shifted_vector(name: str, values: Array) -> Array:
    """Move each value a little, so that a norm stays near 1 and no bias is near 0."""
    generator = generator_for(name)
    shift = generator.choice([-1, 1], values.shape) * generator.uniform(0.1, 0.3, values.shape)
    # Larger biases would drown the tokens, but those of queries and keys reach only the scores.
    gain = 2 if _SCORE_BIAS.search(name) else 0.5 if "bias" in name else 1
    return in_16_bits(values + gain * shift)


def in_16_bits(values: Array) -> Array:
    """Round to values that float16 and bfloat16 both hold exactly, as float32."""
    rounded = np.asarray(values, np.float32).astype(dtype_named("bfloat16")).astype(np.float32)
    return np.where(np.abs(rounded) < _SMALLEST_HALF, np.float32(0), rounded)


def generator_for(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode(errors="backslashreplace")))
