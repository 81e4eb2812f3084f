"""Run a model of transformers on the CPU with visible weights, and name its tensors as a user's checkpoint does."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers

from pytest_ckptguard.checkpoints.builders.architecture import Architecture, is_before_version_5, saved_state
from pytest_ckptguard.checkpoints.builders.configs import Config, changed, flattened
from pytest_ckptguard.checkpoints.model.outputs import Inputs, compared_columns, distance
from pytest_ckptguard.checkpoints.model.tensor_names import HEAD, is_buffer, place_of
from pytest_ckptguard.checkpoints.model.visible_weights import EMBEDDING_FAN_IN, drawn_matrix, is_matrix, shifted_vector
from pytest_ckptguard.formats.tensor import Array, Shape

Outputs = dict[str, list[Array]]  # "logits" or "hidden", each with an array for each of the inputs
NO_EFFECT = 1e-4  # a smaller distance is the rounding of float32

MOST_PARAMETERS = 8_000_000  # of a tiny model, beside its embeddings
# The other implementations leave out features, such as the soft cap of attention.
_PLAIN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": "float32"}
_TASKS = ("MODEL_FOR_MASKED_LM_MAPPING", "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING")
_CHUNK = 8
_ROUNDING = 2.0**-8  # of bfloat16


class NoReference(Exception):
    """transformers cannot say what this checkpoint computes. The message is a clause that says why."""


def architectures_for(config: Config) -> list[Architecture]:
    """Return the class that the config names, or else the classes of its type, those with a head first."""
    if is_before_version_5() and (config.get("text_config") or config).get("rope_parameters"):
        raise NoReference(f"transformers {transformers.__version__} does not read the config's `rope_parameters`")
    names, model_type = config.get("architectures"), config.get("model_type")
    name = names[0] if isinstance(names, list) and names else None
    named: Any = getattr(transformers, str(name), None)
    if hasattr(named, "config_class") and model_type in (None, named.config_class.model_type):
        return [Architecture(named)]
    if config.get("auto_map"):
        raise NoReference("the checkpoint brings its own code, which is not run")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise NoReference(f"transformers {transformers.__version__} has no model type {model_type!r}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    classes = [getattr(transformers, task).get(config_class, None) for task in _TASKS]
    return [Architecture(each[0] if isinstance(each, tuple) else each) for each in classes if each]


def size_of(architecture: Architecture, config: Config) -> int:
    """Count a model's parameters, but for those of its vocabulary, without allocating them."""
    return _size_of(architecture.model(config))


def _for_the_cpu(config: Config) -> Config:
    """A state-space model pads its input to a whole chunk, which takes minutes and changes no output."""
    chunks = (key for key in flattened(config) if re.search(r"(^|\.|mamba_)chunk_size$", key))
    return changed(config, dict.fromkeys(chunks, _CHUNK)) | _PLAIN_KERNELS


def _size_of(model: Any) -> int:
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    return sum(weight.numel() for weight in model.parameters() if vocabulary not in weight.shape[:1])


class ReferenceModel:
    """One class of transformers, with the weights that its models share and the names that the user gives them.

    ``stored`` has the shapes of the user's tensors. Raises NoReference unless ``config`` gives a decoder or a text
    encoder whose output depends on no other tensors than those.
    """

    def __init__(self, architecture: Architecture, config: Config, stored: Mapping[str, Shape], inputs: Inputs) -> None:
        self.architecture = architecture
        self.inputs = inputs
        self._stored = stored
        self._weights: dict[tuple[str, Shape], torch.Tensor] = {}
        model = architecture.model(_for_the_cpu(config), "cpu")
        if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
            raise NoReference(f"{architecture.name} is neither a decoder nor a text encoder")
        self._query_gains = dict(_query_gains(model))
        self.control = Run(self._filled(model), inputs)
        self._naming = max(_namings(architecture.base_prefix), key=self._fit)
        self._copies = {frozenset(names) for names in _by_identity(self._naming(model))}
        self._absent = self._absent_roles()

    def run(self, config: Config) -> "Run":
        """Build the model and run it. Raises anything if the config is not valid."""
        model = self.architecture.model(_for_the_cpu(config), "cpu")
        if _size_of(model) > 4 * MOST_PARAMETERS:
            raise NoReference("the model is too large")
        return Run(self._filled(model), self.inputs)

    def stored_tensors(self, model: Any, only: Collection[str] | None = None) -> dict[str, torch.Tensor]:
        """Return the model's tensors, or those that hold ``only``, as the user's checkpoint would store them."""
        named = self._naming(model, only)
        kept: dict[str, torch.Tensor] = {}
        for names in _by_identity(named):
            # A tie that the user's model has too is stored in the user's way, and a new one under its first name.
            own = [name for name in names if name in self._stored and frozenset(names) in self._copies]
            kept |= {name: named[name] for name in own or names[:1]}
        return {name: tensor for name, tensor in kept.items() if place_of(name).role not in self._absent}

    def _fit(self, naming: Callable[..., dict[str, Any]]) -> int:
        return len(naming(self.control.model).keys() & self._stored.keys())

    def _absent_roles(self) -> set[str]:
        """Return the roles that the user's checkpoint does without, such as a pooler."""
        named = self._naming(self.control.model)
        roles = {place_of(name).role for name in self._stored}
        lacking = [names[0] for names in _by_identity(named) if roles.isdisjoint(place_of(n).role for n in names)]
        own = {id(weight) for weight in self.control.model.state_dict(keep_vars=True).values()}
        for name in lacking:
            is_weight = named[name].is_floating_point() and not is_buffer(name, named[name].ndim)
            if is_weight and (id(named[name]) not in own or self.control.depends_on([named[name]])):
                raise NoReference(f"the checkpoint has no {name}, which {self.architecture.name} of transformers needs")
        return {place_of(name).role for name in lacking}

    def _filled(self, model: Any) -> Any:
        weights = dict(model.named_parameters())
        state = model.state_dict(keep_vars=True)
        weights |= {name: state[name] for name, _ in model.named_buffers() if name in state and name.endswith("_bias")}
        new = {name: weight for name, weight in weights.items() if (name, weight.shape) not in self._weights}
        if new:
            torch.manual_seed(0)
            model.init_weights()  # it tells a norm that starts at 1 from one that starts at 0
        for name, weight in new.items():
            self._weights[name, weight.shape] = self._drawn(model, name, weight)
        for name, weight in weights.items():
            weight.data = self._weights[name, weight.shape]
        return model.float().eval()

    def _drawn(self, model: Any, name: str, weight: torch.Tensor) -> torch.Tensor:
        shape = tuple(weight.shape)
        is_fixed = isinstance(weight, torch.nn.Parameter) and not weight.requires_grad and is_matrix(name, shape)
        if is_fixed or not weight.is_floating_point():
            return weight.data
        if is_matrix(name, shape):
            module = model.get_submodule(name.rpartition(".")[0])
            fan_in = math.prod(shape[1:]) if hasattr(module, "kernel_size") else getattr(module, "nx", shape[-1])
            if isinstance(module, torch.nn.Embedding):
                fan_in = EMBEDDING_FAN_IN * float(getattr(module, "embed_scale", 1)) ** 2
            values = drawn_matrix(name, shape, fan_in / self._query_gains.get(name, 1.0) ** 2)
        else:
            values = shifted_vector(name, weight.detach().float().numpy())
        return torch.from_numpy(np.asarray(values))


class Run:
    """One model, and its outputs for the inputs."""

    def __init__(self, model: Any, inputs: Inputs) -> None:
        self.model = model
        self.widths: dict[str, int] = {}  # of the whole outputs
        self._inputs = inputs
        short = self._outputs(inputs.short)  # first, since dynamic RoPE remembers the longest input
        self.outputs = {kind: [*long, *short[kind]] for kind, long in self._outputs(inputs.long).items()}
        if not all(np.isfinite(output).all() for outputs in self.outputs.values() for output in outputs):
            raise NoReference("the output of transformers is not finite")

    def distance_to(self, other: Outputs) -> float:
        """Return the distance of the first kind of output, on as many of the long inputs as ``other`` has."""
        kind = next(iter(self.outputs))
        count = min(len(self._inputs.long), len(other[kind]))
        return distance(np.concatenate(other[kind][:count]), np.concatenate(self.outputs[kind][:count]))

    def depends_on(self, weights: Collection[torch.Tensor]) -> bool:
        """Tell whether the output changes with these tensors of the model."""
        with _replaced(weights, lambda values: values + torch.randn_like(values)):
            return self.distance_to(self._outputs(self._inputs.long[:1])) > NO_EFFECT

    @cached_property
    def sensitivity(self) -> float:
        """How far the output moves when the weights are off by as much as bfloat16 rounds."""
        weights = [weight for weight in self.model.parameters() if weight.is_floating_point()]
        small = [weight for weight in weights if weight.numel() < MOST_PARAMETERS / 8]
        with _replaced(small, lambda values: values * (1 + _ROUNDING * torch.randn_like(values))):
            return self.distance_to(self._outputs(self._inputs.long[:2]))

    def distance_with_one_epsilon(self, epsilon: float) -> float:
        """Return how far the output moves if the few norms that have a fixed epsilon take that of the others."""
        names = ("eps", "variance_epsilon")
        norms = [(m, n, vars(m)[n]) for m in self.model.modules() for n in names if isinstance(vars(m).get(n), float)]
        fixed = [norm for norm in norms if norm[2] != epsilon]
        if not 0 < len(fixed) <= len(norms) / 2:
            return 0.0
        for module, name, _ in fixed:
            setattr(module, name, epsilon)
        moved = self.distance_to(self._outputs(self._inputs.long))
        for module, name, own in fixed:
            setattr(module, name, own)
        return moved

    def _outputs(self, sequences: list[list[int]]) -> Outputs:
        model = self.model
        found: dict[str, torch.Tensor] = {}
        hook = model.base_model.register_forward_hook(lambda _, __, output: found.update(hidden=output[0]))
        try:
            with torch.no_grad():
                if model.get_output_embeddings() is None:
                    model.base_model(input_ids=torch.tensor(sequences))
                else:
                    output = model(input_ids=torch.tensor(sequences), use_cache=False, return_dict=True)
                    found = {"logits": output.get("logits", output[0]), **found}  # or "prediction_logits"
        finally:
            hook.remove()
        found = {kind: output for kind, output in found.items() if output.shape[:-1] == np.shape(sequences)}
        if not found:
            raise NoReference(f"{type(model).__name__} has no output for each position")
        self.widths = {kind: output.shape[-1] for kind, output in found.items()}
        return {
            kind: list(output[..., compared_columns(output.shape[-1])].float().numpy().copy())
            for kind, output in found.items()
        }


@contextmanager
def _replaced(weights: Collection[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    torch.manual_seed(0)
    before = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = change(weight.data)
        yield
    finally:
        for weight, values in zip(weights, before, strict=True):
            weight.data = values


def _query_gains(model: Any) -> Iterator[tuple[str, float]]:
    """Give each query the factor that makes up for a scale of attention which was meant for larger heads."""
    for name, module in model.named_modules():
        scale, size = getattr(module, "scaling", None), getattr(module, "head_dim", None)
        if isinstance(scale, float) and isinstance(size, int) and scale > 0:
            yield f"{name}.q_proj.weight", 1 / (scale * size**0.5)


def _namings(prefix: str) -> Iterator[Callable[..., dict[str, Any]]]:
    """Give the ways to name a model's tensors that transformers loads, the one that it saves first."""

    def named(is_saved: bool, new: str, is_old: bool, model: Any, only: Collection[str] | None = None) -> Any:
        state = {name: each for name, each in model.state_dict(keep_vars=True).items() if only is None or name in only}
        state = saved_state(model, state) if is_saved else state
        return {renamed(name, new, is_old): each for name, each in state.items() if isinstance(each, torch.Tensor)}

    def renamed(name: str, new: str, is_old: bool) -> str:
        name = {"same": name, "bare": name.removeprefix(prefix), "prefixed": prefix + name}[new]
        if is_old:
            return re.sub(r"LayerNorm\.bias$", "LayerNorm.beta", re.sub(r"LayerNorm\.weight$", "LayerNorm.gamma", name))
        return name

    for choice in product((True, False), ("same", "bare", "prefixed"), (False, True)):
        yield partial(named, *choice)


def _by_identity(tensors: Mapping[str, Any]) -> list[list[str]]:
    """Group the names of each tensor. A head comes after the embedding that it is tied to."""
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(id(tensor), []).append(name)
    return [
        sorted(names, key=lambda name: bool(HEAD.search(name)) or ".decoder.bias" in name) for names in groups.values()
    ]
