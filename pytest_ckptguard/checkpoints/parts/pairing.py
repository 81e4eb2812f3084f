"""Works out which config describes which model, among the parts that a loader uses."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from pytest_ckptguard.checkpoints.model.structure import ModelStructure
from pytest_ckptguard.checkpoints.parts.part import Kind, Part
from pytest_ckptguard.formats.gguf import Gguf
from pytest_ckptguard.formats.layout import Layout
from pytest_ckptguard.validator.names import MODEL_CONFIG


def pair_configs(parts: Sequence[Part]) -> list[Part]:
    """Give each model its own config, and each config the models whose shapes its integers are matched against.

    A model has at most one config of its own, and a config is the own of at most one model.
    """
    models = [part for part in parts if Kind.TENSORS in part.kind]
    paired = {part.name: part for part in parts}
    for model in models:
        # The keys of a GGUF file are a standard, so their names say all.
        if Kind.CONFIG in model.kind and not isinstance(model.layout.format, Gguf):
            paired[model.name] = replace(model, layout=replace(model.layout, described=(model.layout.format,)))
    offers = []
    for config in parts:
        if config.kind not in (Kind.CONFIG, Kind.SIDE_CONFIG) or config.layout.config is None:
            continue
        near = _models_near(config, models)
        described = tuple(model.layout.format for model in near or models)
        layout = replace(config.layout, described=described)
        paired[config.name] = replace(config, layout=layout)
        for model in [*near, *(part for part in parts if part.is_default and Kind.FILE in part.kind and not models)]:
            if model.layout.format.config is None or not config.is_config_file:
                together = replace(layout, format=model.layout.format)
                offers.append((_fit(config, model, together), config, model, together))
    taken: set[str] = set()
    for fit, config, model, together in sorted(offers, key=lambda offer: offer[0], reverse=True):
        if any(fit) and not taken & {config.name, model.name}:
            taken |= {config.name, model.name}
            paired[config.name] = replace(config, kind=Kind.CONFIG, layout=together)
            paired[model.name] = replace(model, layout=together)
    return [_with_used_state_dict(part, models) for part in paired.values()]


def _models_near(config: Part, models: Sequence[Part]) -> list[Part]:
    """The models in the config's file, else those in its folder, else those below that."""
    if not config.is_config_file:
        return [model for model in models if model.file == config.file]
    folder = posixpath.dirname(config.file)
    beside = [model for model in models if posixpath.dirname(model.file) == folder]
    return beside or [model for model in models if not folder or model.file.startswith(f"{folder}/")]


def _fit(config: Part, model: Part, together: Layout) -> tuple[bool, int, bool, int]:
    """How well the config describes the model. Larger is better, and all zeros is not at all."""
    structure = ModelStructure(replace(together, described=together.described and (together.format,)))
    usual_name = posixpath.join(posixpath.dirname(model.file), MODEL_CONFIG)
    return (
        config.is_default and model.is_default,
        sum(setting.is_confirmed for setting in structure.settings),
        config.name == usual_name or not config.is_config_file,
        len(structure.matched_sizes) if posixpath.dirname(config.file) == posixpath.dirname(model.file) else 0,
    )


def _with_used_state_dict(part: Part, models: Sequence[Part]) -> Part:
    """Make a file's container faults hit a state dict that the loader reads, since it may never open the others."""
    inside = [model for model in models if model.file == part.name and model.name != part.name]
    if inside:
        return replace(part, layout=inside[0].layout)
    return part
