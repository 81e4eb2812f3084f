"""Judge a quantised weight, which is stored as several tensors, against the shape that its values must have.

For example, MLX stores a weight of shape (896, 512) in 4 bits as ``weight`` (896, 64), ``scales`` (896, 8) and
``biases`` (896, 8). A weight passes if its parts have the shapes that the config's bits and groups give. It is in doubt
if they fit other bits or groups, since methods choose those for each layer, and it is wrong if they fit none.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from .contract_shapes import Axis, Sizes, as_text, is_conv1d, wrong_axis
from .info import TensorInfo, Weights

PLAIN_TYPES = frozenset({"float16", "bfloat16", "float32", "float64"})
_VALUES = ("weight", "qweight", "weight_packed")  # the parts that hold the values themselves
# The other parts, each by what follows the module's name. Those of bitsandbytes in 4 bits begin with "weight.".
_COMPANIONS = frozenset(
    {"scales", "biases", "global_scale", "qzeros", "g_idx", "SCB", "weight_format", "activation_scale", "input_scale"}
    | {f"weight_{part}" for part in ("scale", "scale_inv", "scale_2", "global_scale", "zero_point", "g_idx", "shape")}
    | {f"weight.{part}" for part in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state")}
    | {"input_zero_point", "input_global_scale"}
)
_CACHE_SCALES = frozenset({"k_scale", "v_scale", "q_scale", "prob_scale"})  # some writers put them in a projection
_UNIFORM = ("input_scale", "weight_zero_point", "weight_shape")  # where one weight has these, all usually do
_PARTS = _COMPANIONS | set(_VALUES)
_BNB_PART = re.compile(r"(.*)\.(weight\.\w+)(?:\.bitsandbytes__\w+)?", re.DOTALL)
_BYTES = {"uint8": 1, "int8": 1, "float16": 2, "bfloat16": 2, "float32": 4}

Parts = dict[str, TensorInfo]


class Finding(NamedTuple):
    """What is amiss with a quantised weight."""

    kind: str  # "missing", "shape" or "doubt"
    part: str
    text: str  # for "shape", the shape that the part must have; for "doubt", a reason


class _Packing(NamedTuple):
    """The bits of a value and the sizes of a group that may have been used."""

    bits: tuple[int, ...]
    groups: tuple[int, ...]  # -1 stands for a whole row
    is_stated: bool = True

    def words(self, axis: Axis, width: int = 32) -> Axis:
        """The length of an axis whose values are packed into words. Libraries round in different ways."""
        return axis and tuple(
            length
            for size, bits in itertools.product(axis, self.bits)
            for length in (-(-size * bits // width), size * bits // width, size // width * bits)
        )

    def grouped(self, axis: Axis) -> Axis:
        """The length of an axis that has one entry for each group."""
        return axis and tuple(
            length
            for size, group in itertools.product(axis, self.groups)
            for length in ((-(-size // group), size // group) if group > 0 else (1,))
        )


_ANY_PACKING = _Packing(tuple(range(1, 9)), (-1, *(2**power for power in range(3, 11))), is_stated=False)


class _Layout(NamedTuple):
    """The shapes that each part may have. With none, it may have any."""

    needed: dict[str, list[Sizes]]
    optional: dict[str, list[Sizes]]


def quantisation_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of the quantisation that a config states, which are empty if it states none."""
    for scope in (config, config.get("text_config")):
        for key in ("quantization", "quantization_config", "compression_config"):
            settings = scope.get(key) if isinstance(scope, dict) else None
            if settings and isinstance(settings, dict):
                is_mlx = key == "quantization" and "bits" in settings
                return {**settings, "quant_method": "mlx"} if is_mlx else settings
    return {}


def is_quantised(weights: Weights, config: Mapping[str, Any]) -> bool:
    """Whether the config speaks of any quantisation, known or not. GGUF keeps the true shapes of what it packs."""
    return weights.format != "gguf" and any("quantiz" in key and config[key] for key in config)


def describes_parts(patterns: Mapping[str, Any]) -> bool:
    """Whether a model has roles for the parts of quantised weights, so that they are judged like any other tensor."""
    return any(_split(pattern)[1] in _PARTS - {"weight"} for pattern in patterns)


class QuantisedWeights:
    """The quantised weights among a set of tensors."""

    def __init__(self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]) -> None:
        self._tensors, self._settings = tensors, quantisation_of(config)
        self._method = str(self._settings.get("quant_method")).lower()
        self._findings: dict[tuple[Any, ...], Finding | None] = {}
        self.parts: dict[str, Parts] = {}  # by the name that the weight has in a plain model
        self._others: dict[str, TensorInfo] = {}
        if self._settings or not PLAIN_TYPES.issuperset({tensor.dtype for tensor in tensors.values()}):
            self._find_parts()

    @property
    def is_only_stated(self) -> bool:
        """Whether the config names a method whose loaders need stored scales, and no weight has any."""
        return bool(self._tensors) and not self.parts and self._method in ("gptq", "awq", "fp8")

    def folded(self) -> Mapping[str, TensorInfo]:
        """The tensors, with one entry under the plain name in place of the parts of each quantised weight."""
        if not self.parts:
            return self._tensors
        return self._others | {name: next(iter(parts.values())) for name, parts in self.parts.items()}

    def judge(self, name: str, sizes: Sizes | None) -> Finding | None:
        """What is amiss with the weight ``name``, whose values have these sizes."""
        parts = self.parts[name]
        own = self._settings.get(name.removesuffix(".weight"))  # MLX lists the layers that differ from the rest
        packing = _stated_packing(own) if isinstance(own, dict) else self._packing
        stored = [(part, tensor.dtype, tensor.shape) for part, tensor in parts.items()]
        key = (sizes, packing, is_conv1d(name), *stored)
        if key not in self._findings:
            finding = self._judge(parts, sizes, packing)
            if finding and sizes and is_conv1d(name):
                finding = self._judge(parts, sizes[::-1], packing)
            self._findings[key] = finding
        return self._findings[key]

    def _find_parts(self) -> None:
        modules: dict[str, Parts] = defaultdict(dict)
        for name, tensor in self._tensors.items():
            module, part = _split(name)
            if (part in _PARTS and module) or (part in _CACHE_SCALES and module.endswith("_proj")):
                modules[f"{module}.weight"][part] = tensor
            else:
                self._others[name] = tensor
        for name, parts in modules.items():
            weight = parts.get("weight")
            if weight and len(parts) == 1 and (weight.dtype in PLAIN_TYPES or not self._settings):
                self._others[name] = weight
            else:
                self.parts[name] = parts

    @cached_property
    def _schemes(self) -> list[Mapping[str, Any]]:
        """The settings, and those of each group of compressed-tensors."""
        groups = self._settings.get("config_groups")
        schemes = groups.values() if isinstance(groups, dict) else ()
        weights = [scheme.get("weights") for scheme in schemes if isinstance(scheme, dict)]
        return [self._settings, *(each for each in weights if isinstance(each, dict))]

    @cached_property
    def _packing(self) -> _Packing:
        return _stated_packing(*self._schemes)

    @cached_property
    def _blocks(self) -> list[list[int]]:
        """The height and the width of each kind of block that has one scale."""
        stated = [scheme.get("weight_block_size") or scheme.get("block_structure") for scheme in self._schemes]
        return [block for block in stated if isinstance(block, list) and list(map(type, block)) == [int, int]]

    @cached_property
    def _stored_parts(self) -> set[str]:
        return {part for parts in self.parts.values() for part in parts}

    def _judge(self, parts: Parts, sizes: Sizes | None, stated: _Packing) -> Finding | None:
        values = next((part for part in _VALUES if part in parts), None)
        if values is None:
            return Finding("missing", next((part for part in _VALUES[1:] if part in self._stored_parts), "weight"), "")
        describe = self._layout_of(parts, values)
        if describe is None or sizes is None or len(sizes) < 2:
            return Finding("doubt", values, "it is quantised in a way that the validator cannot judge")
        layout = describe(parts, sizes, stated)
        loose = describe(parts, sizes, _ANY_PACKING._replace(groups=stated.groups + _ANY_PACKING.groups))
        wrong = _misshapen(parts, loose)
        if wrong:
            wanted = (layout.needed | layout.optional)[wrong][0]
            return Finding("shape", wrong, as_text(tuple(axis and axis[:1] for axis in wanted)))
        absent = [part for part in layout.needed if part not in parts]
        # A part that no weight has is one that this writer leaves out.
        lost = [part for part in absent if part in self._stored_parts]
        if lost:
            return Finding("missing", lost[0], "")
        absent += [part for part in _UNIFORM if part in self._stored_parts and part not in parts]
        if absent:
            return Finding("doubt", values, f"it is quantised, and has no {absent[0]}")
        if not self._settings or (not stated.bits and parts[values].dtype in ("int32", "uint32")):
            return Finding("doubt", values, "the config does not say how it is quantised")
        odd = _misshapen(parts, layout)
        return Finding("doubt", odd, "its shape is not that of the bits and the groups in the config") if odd else None

    def _layout_of(self, parts: Parts, values: str) -> Callable[[Parts, Sizes, _Packing], _Layout] | None:
        """The function that gives the layout of a weight, if its method is known."""
        settings, method, dtype = self._settings, self._method, parts[values].dtype
        if any(part.startswith("weight.") for part in parts) or (dtype == "uint8" and settings.get("load_in_4bit")):
            return _bnb_4_bits if values == "weight" and dtype in _BYTES else None
        if values == "weight":
            if dtype == "uint32" and method in ("mlx", "none"):
                return _mlx
            if dtype == "int8" and ("SCB" in parts or settings.get("load_in_8bit")):
                return _bnb_8_bits
            if dtype.startswith("float8") or (dtype == "int8" and method == "compressed-tensors"):
                return self._scaled
            return _unpacked if dtype in PLAIN_TYPES and method != "mlx" else None
        if values == "weight_packed":
            return self._compressed if method == "compressed-tensors" and dtype in ("int32", "uint8") else None
        variant = str(
            settings.get("checkpoint_format" if method == "gptq" else "version") or settings.get("format")
        ).lower()
        layouts = {("gptq", name): self._gptq for name in ("none", "gptq", "gptq_v2")}
        layouts |= {("awq", "none"): self._awq, ("awq", "gemm"): self._awq, ("awq", "gemv"): _awq_gemv}
        return layouts.get((method, variant)) if dtype == "int32" else None

    def _scaled(self, parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
        """FP8 and INT8: the weight has its true shape, and a scale for all of it, for each row or for each block."""
        *outer, rows, columns = sizes
        shapes: list[Sizes] = [(), ((1,),), ((1,), (1,)), (*outer, rows), (*outer, rows, (1,))]
        grids = [[_Packing((), (size,)) for size in block] for block in self._blocks]
        blocked: list[Sizes] = [(*outer, high.grouped(rows), wide.grouped(columns)) for high, wide in grids]
        shapes = blocked if blocked and len(self._schemes) <= 2 else blocked + shapes
        scales = ("weight_scale_inv", "weight_scale")
        scale = next((part for among in (parts, self._stored_parts) for part in scales if part in among), scales[1])
        return _Layout({"weight": [sizes], scale: shapes if packing.is_stated else []}, {})

    def _compressed(self, parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
        """compressed-tensors packs the last axis into words or bytes, with a scale for each group, row or all."""
        *rows, columns = sizes
        words = packing.words(columns, 8 if parts["weight_packed"].dtype == "uint8" else 32)
        scales: list[Sizes] = [(*rows, packing.grouped(columns)), (*rows, (1,)), ((1,),), ()]
        return _Layout({"weight_packed": [(*rows, words)], "weight_scale": [] if self._blocks else scales}, {})

    def _gptq(self, parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
        """GPTQ transposes the weight, and packs the inputs. With ``desc_act``, ``g_idx`` gives their groups."""
        *outer, outputs, inputs = sizes
        groups = packing.grouped(inputs)
        needed: dict[str, list[Sizes]] = {
            "qweight": [(*outer, packing.words(inputs), outputs)],
            "scales": [(*outer, groups, outputs)],
            "qzeros": [(*outer, groups, packing.words(outputs))],
        }
        order: dict[str, list[Sizes]] = {"g_idx": [(*outer, inputs)]}
        is_reordered = self._settings.get("desc_act") is True and self._settings.get("group_size") != -1
        return _Layout(needed | order, {}) if is_reordered else _Layout(needed, order)

    def _awq(self, parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
        """AWQ transposes the weight, and packs the outputs."""
        *outer, outputs, inputs = sizes
        groups, words = packing.grouped(inputs), packing.words(outputs)
        needed: dict[str, list[Sizes]] = {"qweight": [(*outer, inputs, words)], "scales": [(*outer, groups, outputs)]}
        return _Layout(needed | {"qzeros": [(*outer, groups, words)]}, {})


def _awq_gemv(parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
    """This kernel keeps the weight's order, and pads the groups."""
    *rows, columns = sizes
    padded: list[Sizes] = [(*rows, None)]
    return _Layout({"qweight": [(*rows, packing.words(columns))], "scales": padded, "qzeros": padded}, {})


def _mlx(parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
    """MLX packs the last axis. Only its affine mode has biases, and the other modes keep their scales in bytes."""
    *rows, columns = sizes
    groups: list[Sizes] = [(*rows, packing.grouped(columns))]
    needed: dict[str, list[Sizes]] = {"weight": [(*rows, packing.words(columns))], "scales": groups}
    if "scales" in parts and parts["scales"].dtype != "uint8":
        needed["biases"] = groups
    return _Layout(needed, {})


def _bnb_4_bits(parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
    """bitsandbytes stores two values in a byte, all in one column, so that only their number can be judged."""
    counts = None if None in sizes else tuple(map(math.prod, itertools.product(*filter(None, sizes))))
    words = _Packing((4,), ()).words(counts, 8 * _BYTES[parts["weight"].dtype])
    blocks = _Packing((), tuple(2**power for power in range(5, 13))).grouped(counts)
    needed: dict[str, list[Sizes]] = {"weight": [(words, (1,)), ((1,), words), (words,)], "weight.absmax": [(blocks,)]}
    if not packing.is_stated and words and math.prod(parts["weight"].shape) in words:
        needed["weight"] = []
    needed |= {"weight.quant_map": [], "weight.quant_state": []}
    if any("nested" in part or (part == "weight.absmax" and parts[part].dtype == "uint8") for part in parts):
        needed |= {"weight.nested_absmax": [], "weight.nested_quant_map": []}
    return _Layout(needed, {})


def _bnb_8_bits(parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
    return _Layout({"weight": [sizes], "SCB": [sizes[:-1]]}, {})


def _unpacked(parts: Parts, sizes: Sizes, packing: _Packing) -> _Layout:
    """The weight is still in floats, beside the scales with which a loader may quantise it."""
    return _Layout({"weight": [sizes]}, {})


def _misshapen(parts: Parts, layout: _Layout) -> str | None:
    """The first stored part that has none of its shapes."""
    for part, shapes in (layout.needed | layout.optional).items():
        if part in parts and shapes and all(wrong_axis(parts[part].shape, sizes) is not None for sizes in shapes):
            return part
    return None


def _stated_packing(*schemes: Mapping[str, Any]) -> _Packing:
    def numbers(*keys: str) -> tuple[int, ...]:
        values = (scheme.get(key) for scheme in schemes for key in keys)
        return tuple(value for value in values if type(value) is int and value < 1 << 32)

    return _Packing(numbers("bits", "w_bit", "num_bits"), numbers("group_size", "q_group_size") or (-1,))


def _split(name: str) -> tuple[str, str]:
    """A tensor's module, and what the tensor is called within it."""
    match = _BNB_PART.fullmatch(name) if ".weight." in name else None
    module, _, part = name.rpartition(".")
    return (match[1], match[2]) if match else (module, part)
