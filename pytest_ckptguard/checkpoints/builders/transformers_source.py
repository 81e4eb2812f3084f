"""Read what transformers assumes about a type of model, from its installed source.

Importing it would take seconds, and torch with it. Only what the source states plainly is returned, and without
transformers nothing is.
"""

import ast
import re
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_ckptguard.support.files import bytes_if_readable

DERIVED = "derived"  # the default follows from the hidden size and the heads
_PLAIN_FIELDS = ("tie_word_embeddings", "hidden_act", "attention_bias", "mlp_bias")
_DERIVATIONS = {
    "head_dim": "self.hidden_size // self.num_attention_heads",
    "num_key_value_heads": "self.num_attention_heads",
}
_USUAL_THETA = 10000.0


@cache
def config_defaults(model_type: str) -> dict[str, Any] | None:
    """Return the values that some keys get when a config leaves them out, or None for an unknown type."""
    config_class = _config_class(model_type)
    if config_class is None:
        return None
    stated = _constants(config_class)
    methods = "\n".join(ast.unparse(node) for node in config_class.body if isinstance(node, ast.FunctionDef))
    defaults = {key: stated[key] for key in _PLAIN_FIELDS if stated.get(key) is not None and key not in methods}
    for key, formula in _DERIVATIONS.items():
        assignments = re.findall(rf"self\.{key} = (.*)", methods)
        if key in stated and stated[key] is None and assignments in ([formula], [f"self.{key} or {formula}"]):
            defaults[key] = DERIVED
    theta = stated.get("default_theta", None if "default_theta" in ast.unparse(config_class) else _USUAL_THETA)
    if theta and "rope_parameters" in stated and stated["rope_parameters"] is None and "rope" not in methods:
        defaults["rope_theta"] = theta
    return defaults


@cache
def has_no_field(model_type: str, key: str) -> bool:
    """Whether this type is known, and its config has no such field, so that no default fills the gap."""
    config_class = _config_class(model_type)
    return config_class is not None and key not in ast.unparse(config_class)


@cache
def base_model_prefix(model_type: str) -> str | None:
    """Return what transformers puts before the names of a base model's tensors once it has a head."""
    source = _source(model_type, "modeling").decode(errors="replace")
    bases = re.findall(r"^class \w+\(PreTrainedModel\):\n((?:(?: .*)?\n)*)", source, re.MULTILINE)
    prefixes = {prefix for body in bases for prefix in re.findall(r'base_model_prefix = "(\w+)"', body)}
    return prefixes.pop() if len(prefixes) == 1 else None


@cache
def ignores_head_dim(model_type: str) -> bool:
    """Whether this type is known, and its attention does not take the head size from the config."""
    source = _source(model_type, "modeling")
    return bool(source) and not re.search(rb"self\.head_dim = .*config(\.|, \")head_dim", source)


@cache
def _config_class(model_type: str) -> ast.ClassDef | None:
    classes = (node for node in ast.parse(_source(model_type, "configuration")).body if isinstance(node, ast.ClassDef))
    return next((node for node in classes if _constants(node).get("model_type") == model_type), None)


def _source(model_type: str, kind: str) -> bytes:
    spec = PathFinder.find_spec("transformers")  # not sys.modules, where a test may have put a stand-in
    if spec is None or spec.origin is None or not re.fullmatch(r"[\w-]+", model_type):
        return b""
    module = model_type.replace("-", "_").removesuffix("_text")
    return bytes_if_readable(Path(spec.origin).parent / "models" / module / f"{kind}_{module}.py")


def _constants(node: ast.ClassDef) -> dict[str, Any]:
    """Return the attributes of a class that are set to constants."""
    found = {}
    for statement in node.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and isinstance(statement.value, ast.Constant):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found[ast.unparse(target)] = statement.value.value
    return found
