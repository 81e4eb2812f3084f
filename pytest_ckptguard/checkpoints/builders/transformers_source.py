"""Reads what transformers assumes about a type of model from the syntax tree of its installed source.

Even one config class imports torch, which takes longer than a small run. So only what the source states plainly is
known here, and a case that needs more is skipped with the reason.
"""

import ast
import sys
from collections import defaultdict
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_ckptguard.support.files import bytes_if_readable

DERIVED = "derived"  # the default follows from the hidden size and the heads
PLAIN_FIELDS = ("tie_word_embeddings", "hidden_act", "attention_bias", "mlp_bias")
_DERIVATIONS = {"head_dim": "hidden_size // num_attention_heads", "num_key_value_heads": "num_attention_heads"}
_USUAL_THETA = 10000.0
_NEEDS = "only transformers can tell whether this case suits the model"
_NOT_INSTALLED = f"{_NEEDS}, and it is not installed: pip install 'pytest-ckptguard[transformers]'"
_UNKNOWN_TYPE = f"{_NEEDS}, and the installed version does not know its `model_type`"
_UNCONFIRMED = f"{_NEEDS}, and its source does not confirm that"


def source_of(model_type: object) -> "ModelSource":
    """Return the source of the ``model_type`` that a config states."""
    # sys.modules may hold a test's stand-in, so it only counts where it bars the import.
    spec = None if sys.modules.get("transformers", sys) is None else PathFinder.find_spec("transformers")
    return _source_in(Path(spec.origin).parent if spec and spec.origin else None, str(model_type))


@cache
def _source_in(package: Path | None, model_type: str) -> "ModelSource":
    return ModelSource(package, model_type)


class ModelSource:
    """The config class and the model classes of one ``model_type``. ``package`` is None without transformers."""

    def __init__(self, package: Path | None, model_type: str) -> None:
        self._package = package
        self._model_type = model_type

    @property
    def is_installed(self) -> bool:
        return self._package is not None

    @property
    def is_known(self) -> bool:
        return self._config_class is not None

    @property
    def why_unsure(self) -> str:
        """The reason to give where an answer is missing."""
        return _UNCONFIRMED if self.is_known else _UNKNOWN_TYPE if self.is_installed else _NOT_INSTALLED

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The values that some keys get when a config leaves them out."""
        config_class = self._config_class
        # Version 4 hands the keys of a model with several parts on to its text model.
        if config_class is None or self.mentions("sub_configs['text_config'](**kwargs)"):
            return {}
        stated, given = _constants(config_class), _values_given(config_class)
        defaults = {key: stated[key] for key in (*PLAIN_FIELDS, "rope_theta") if key in stated and not given[key]}
        for key, formula in _DERIVATIONS.items():
            spellings = ({formula}, {f"{key} or {formula}"}, {f"{key} if {key} is not None else {formula}"})
            if stated.get(key, "") is None and given[key] in spellings and self.mentions(f"self.{key} = "):
                defaults[key] = DERIVED
        methods = (node for node in config_class.body if isinstance(node, ast.FunctionDef))
        if stated.get("rope_parameters", "") is None and not any("rope" in ast.unparse(node) for node in methods):
            defaults["rope_theta"] = stated.get("default_theta") if self.mentions("default_theta") else _USUAL_THETA
        # Before version 5, the base class had this spelling, and tied the head.
        if list(map(ast.unparse, config_class.bases)) == ["PretrainedConfig"] and not self.mentions(PLAIN_FIELDS[0]):
            defaults[PLAIN_FIELDS[0]] = True
        return {key: value for key, value in defaults.items() if value is not None}

    def mentions(self, key: str) -> bool:
        """Whether the config class has anything to say of a field, such as a default."""
        return self._config_class is not None and key in ast.unparse(self._config_class)

    @cached_property
    def prefix(self) -> str | None:
        """What the names of a base model's tensors begin with once it has a head."""
        bases = (node for node in self._model_classes if "PreTrainedModel" in map(ast.unparse, node.bases))
        prefixes = {_constants(node).get("base_model_prefix") for node in bases} - {None, ""}
        return prefixes.pop() if len(prefixes) == 1 else None

    @cached_property
    def reads_head_dim(self) -> bool:
        """Whether the attention takes the size of its heads from the config."""
        attentions = (node for node in self._model_classes if "Attention" in node.name)
        values = (value for node in attentions for value in _values_given(node)["head_dim"])
        return any("config.head_dim" in value or "config, 'head_dim'" in value for value in values)

    @cached_property
    def _config_class(self) -> ast.ClassDef | None:
        classes = reversed(self._classes("configuration"))  # in version 4, a vision tower's may have the same type
        return next((node for node in classes if _constants(node).get("model_type") == self._model_type), None)

    @cached_property
    def _model_classes(self) -> list[ast.ClassDef]:
        return self._classes("modeling")

    def _classes(self, kind: str) -> list[ast.ClassDef]:
        module = self._model_type.replace("-", "_").removesuffix("_text")
        if self._package is None or not module.isidentifier():
            return []
        source = bytes_if_readable(self._package / "models" / module / f"{kind}_{module}.py")
        return [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]


def _constants(node: ast.ClassDef) -> dict[str, Any]:
    """Return the attributes of a class, and the arguments of its constructor, whose defaults are constants."""
    found: dict[str, ast.expr | None] = {}
    for statement in node.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found[ast.unparse(target)] = statement.value
        elif isinstance(statement, ast.FunctionDef) and statement.name == "__init__":
            names = (argument.arg for argument in reversed(statement.args.args))
            found |= zip(names, reversed(statement.args.defaults), strict=False)
    return {name: value.value for name, value in found.items() if isinstance(value, ast.Constant)}


def _values_given(node: ast.ClassDef) -> defaultdict[str, set[str]]:
    """Return, by name, what the methods of a class assign to it or pass under it, other than its own value."""
    given = defaultdict(set)
    for each in (each for method in node.body if isinstance(method, ast.FunctionDef) for each in ast.walk(method)):
        if isinstance(each, ast.Assign):
            for target in each.targets:
                given[_plain(target)].add(_plain(each.value))
        elif isinstance(each, ast.keyword) and each.arg:
            given[each.arg].add(_plain(each.value))
        elif isinstance(each, ast.Constant) and isinstance(each.value, str):
            given[each.value].add("anything")  # as through `setattr` or `kwargs`
    return defaultdict(set, {name: values - {name} for name, values in given.items()})


def _plain(node: ast.expr) -> str:
    return ast.unparse(node).replace("self.", "")
