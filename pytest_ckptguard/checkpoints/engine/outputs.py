"""Gets a model's outputs from the test, and measures how much the loader's own rounding moves them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pytest_ckptguard.checkpoints.engine.loads import Loads
from pytest_ckptguard.checkpoints.engine.outcome import CONTROL, Outcome
from pytest_ckptguard.checkpoints.model.outputs import distance
from pytest_ckptguard.checkpoints.model.visible_weights import generator_for, in_16_bits
from pytest_ckptguard.checkpoints.workspace import Writer
from pytest_ckptguard.formats.tensor import Array, is_float

Nudge = Callable[[str, Array], Array]  # gets a tensor's name and values, and returns other values

_NUDGE = 0.01  # of each weight. It takes some weights of 4 bits to their next value, and bends the output little
# A right loader is about as far off as the nudges show, or less. One with 4 bits is up to twice as far.
USUAL_ROUNDING, MOST_ROUNDING = 1.25, 4
APPROXIMATION = 0.03  # GELU as a sigmoid, the coarsest approximation in use, is about half as far off


def as_output(result: Any) -> Array | None:
    """Return a test's result as float32, or None if it is no array of floats. It may be of any framework."""
    if hasattr(result, "detach"):  # torch's tensors may have a gradient, a device, or a type that numpy lacks
        result = result.detach().cpu()
        result = result.float() if result.is_floating_point() else result
    elif hasattr(result, "tolist") and not hasattr(result, "__array__"):  # so may MLX's
        result = result.tolist()
    try:
        array = np.asarray(result)
    except (TypeError, ValueError):
        return None
    return array.astype(np.float32) if array.ndim and array.size and is_float(array.dtype) else None


def control_output(loads: Loads, name: str, write: Writer, token_ids: list[int]) -> tuple[Outcome, Array | None]:
    """Load a valid checkpoint, and return what it computes for the token ids."""
    return loads.control_for(token_ids, name, write, as_output)


def measure_rounding(
    loads: Loads, nudged: Callable[[Nudge], Writer], inputs: Sequence[list[int]], outputs: Sequence[Array]
) -> float:
    """Return how far rounding takes the loader's output, or infinity if that cannot be measured.

    This needs no reference, so it also holds for a loader that computes the wrong model. All weights are nudged one
    way and then the other. In exact arithmetic the two changes of the output cancel, and what is left is rounding.
    ``outputs`` are those of the checkpoint itself for ``inputs``.
    """
    count = 1 if outputs[0].size > outputs[0].shape[-1] else len(outputs)  # the positions of one input are enough
    bent = []
    for token_ids, output in zip(inputs[:count], outputs, strict=False):
        writers = {sign: nudged(partial(_nudge, sign)) for sign in (1, -1)}
        up, down = (
            control_output(loads, f"{CONTROL}, nudged {sign:+}", w, token_ids)[1] for sign, w in writers.items()
        )
        if up is None or down is None or not up.shape == down.shape == output.shape:
            return math.inf
        bent.append(up + down - output)
    # Rounding touches every position, while the nudge sends only some tokens to other experts.
    return distance(np.stack(bent), np.stack(outputs[:count]), quantile=0.25)


def _nudge(sign: int, name: str, values: Array) -> Array:
    """Move each value by a step that 16 bits hold, so that storing it adds no rounding of its own."""
    wide = values.astype(np.float32)
    directions = generator_for(name).integers(0, 2, values.shape, np.int8) * 2 - 1
    step = in_16_bits(wide * (1 + np.float32(_NUDGE) * directions)) - in_16_bits(wide)
    return np.asarray(wide + sign * step)


def nudged_floats(tensors: Mapping[str, Array], nudge: Nudge) -> dict[str, Array]:
    """Nudge the tensors that hold floats. Those that are equal, as tied ones are, stay so."""
    first_names: dict[bytes, str] = {}
    return {
        name: nudge(first_names.setdefault(array.reshape(-1)[:64].tobytes(), name), array)
        for name, array in tensors.items()
        if is_float(array.dtype)
    }


def in_percent(share: float) -> str:
    """Write a distance for a message."""
    return f"{100 * share:.{0 if share >= 0.1 else 1 if share >= 0.01 else 2}f}%"
