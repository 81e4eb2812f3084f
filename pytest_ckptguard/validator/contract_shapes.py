"""The shape that a contract gives a tensor for one config, and the other orders in which libraries store its axes."""

import math

from .errors import shortened

Axis = tuple[int, ...] | None  # the sizes that an axis may have, or None for any
Sizes = tuple[Axis, ...]

# GPT-2 and its relatives keep these as (inputs, outputs). Converters and quantisers make them ordinary linear layers.
_CONV1D = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


def wrong_axis(shape: tuple[int, ...], sizes: Sizes) -> int | None:
    """The first axis that has none of its sizes, -1 if the rank differs, or None if the shape fits."""
    if len(shape) != len(sizes):
        return -1
    return next((axis for axis, choices in enumerate(sizes) if choices and shape[axis] not in choices), None)


def least_count(sizes: Sizes | None) -> int:
    """How many values a tensor of these sizes has at least."""
    return math.prod(min(choices) for choices in sizes or () if choices)


def is_conv1d(name: str) -> bool:
    """Whether transformers may store this weight transposed."""
    return name.endswith(_CONV1D)


def is_channels_last(shape: tuple[int, ...], sizes: Sizes) -> bool:
    """Whether the shape is that of a convolution as MLX stores it, with the input channels moved to the end."""
    return len(sizes) > 2 and wrong_axis(shape, (sizes[0], *sizes[2:], sizes[1])) is None


def as_text(sizes: Sizes) -> str:
    """The sizes as a message shows them, such as "(28, 16 or 32)"."""
    return as_tuple([shortened(" or ".join(map(str, dict.fromkeys(axis)))) if axis else "any" for axis in sizes])


def as_tuple(items: list[str]) -> str:
    """The items as Python writes a tuple."""
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
