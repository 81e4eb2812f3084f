"""The catalogue against a loader that is not ours."""

from fnmatch import fnmatchcase
from importlib.util import find_spec

import pytest
from case_runner import accepted, cases_of, copy_of, outcome, outcomes
from strict_transformers import load_strictly

from pytest_ckptguard import Checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore:Initializing zero-element"),
    pytest.mark.skipif(not (find_spec("torch") and find_spec("transformers")), reason="needs torch and transformers"),
]
ARCHITECTURES = (
    *("llama", "gpt2", "gpt_neox", "phi3", "mpt", "smollm3"),
    *("granitemoe", "mamba", "modernbert", "distilbert"),
)
# Cases that transformers loads: the pattern, the architectures, and why it is transformers that is wrong.
TRANSFORMERS_IS_WRONG = (
    (
        "config/negative:n_head*",
        ("gpt2", "distilbert"),
        "it checks only that the count divides the hidden size, and the model then fails in its first forward pass",
    ),
    (
        "config/ungrouped:*",
        ("llama", "smollm3", "granitemoe"),
        "it rounds the size of a group down with no check, and the model then fails in its first forward pass",
    ),
    (
        "config/indivisible:n_heads",
        ("mpt",),
        "it rounds the head size down with no check, and the model then fails in its first forward pass",
    ),
)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def copy(architecture, tmp_path_factory):
    return copy_of(Checkpoint.from_transformers(architecture), tmp_path_factory.mktemp(architecture))


def test_it_refuses_every_default_tensor_and_config_case(architecture, copy, tmp_path):
    assert isinstance(outcome(copy, copy.write, load_strictly, tmp_path), dict)
    cases = cases_of(copy, "tensor-shape", "tensor-missing", "config")
    assert len(cases) > 80
    if architecture != "llama":  # it compares whole shapes, so one wrong shape shows that it needs the tensor
        one_of_each = {case.role: case for case in cases.values() if case.group == "tensor-shape"}
        cases = {
            key: case for key, case in cases.items() if case.group != "tensor-shape" or case is one_of_each[case.role]
        }
    patterns = [pattern for pattern, architectures, _ in TRANSFORMERS_IS_WRONG if architecture in architectures]
    excused = {case for case in cases for pattern in patterns if fnmatchcase(case, pattern)}
    assert len(excused) == len(patterns)
    # A newer transformers may refuse an excused case too.
    assert accepted(copy, cases.values(), load_strictly, tmp_path) - excused == set()


def test_it_loads_every_valid_variant_unchanged(architecture, copy, tmp_path):
    expected = outcome(copy, copy.write, load_strictly, tmp_path)
    assert isinstance(expected, dict)
    # Only the variants of the config's text differ between architectures.
    cases = [
        case for case in cases_of(copy, "valid").values() if architecture == "llama" or case.target == "config.json"
    ]
    for case_id, result in outcomes(copy, cases, load_strictly, tmp_path).items():
        assert result == expected, case_id
