import dataclasses

import ml_dtypes
import numpy as np
import pytest

from pytest_ckptguard.checkpoints.engine import digest as digests
from pytest_ckptguard.checkpoints.engine.digest import drain


def digest(result):
    return digests.digest(result).value


A, B = np.arange(6.0).reshape(2, 3), np.ones(4, ml_dtypes.bfloat16)


@dataclasses.dataclass
class Weights:
    first: object


class Model:
    def __init__(self, weight):
        self.weight = weight


class Guarded:
    def __init__(self, weight):
        self._weight = weight

    @property
    def weight(self):
        raise AssertionError("no property is run")


class Module(Model):
    def state_dict(self):
        return {"weight": self.weight}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: a,
        lambda a: {"x": [a]},
        lambda a: iter([("x", a)]),
        lambda a: {"x": a}.values(),
        Weights,
        Model,
        Guarded,
        Module,
    ],
)
def test_a_digest_follows_values_shapes_and_dtypes(wrap):
    assert digest(wrap(A)) == digest(wrap(np.asfortranarray(A)))
    assert len({digest(wrap(array)) for array in (A, A + 1, A.reshape(3, 2), A.view(np.int64), B)}) == 5


def test_the_order_of_names_does_not_count_and_that_of_a_sequence_does():
    assert digest({"a": A, "b": B}) == digest({"b": B, "a": A}) != digest({"a": B, "b": A})
    assert digest([("a", A), ("b", B)]) == digest([("b", B), ("a", A)])
    assert digest([A, B]) != digest([B, A])


def test_a_key_that_a_valid_variant_adds_does_not_count():
    assert digest({"a": A, "config": {"ckptguard_note": 1, "general.alignment": 64}}) == digest({"a": A, "config": {}})


def test_nothing_and_an_endless_result_have_no_digest(monkeypatch):
    monkeypatch.setattr(digests, "MAX_MEMBERS", 1000)
    loop = []
    loop.append(loop)
    assert digest(loop)
    assert digest(None) is None
    assert digest(iter(int, 1)) is None


@pytest.mark.parametrize("read", [digest, drain])
def test_what_a_lazy_loader_raises_passes_through(read):
    with pytest.raises(ZeroDivisionError):
        read({"tensors": (1 / size for size in (1, 0))})


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3)
    assert digest(tensor.T) == digest(tensor.T.contiguous()) != digest(tensor.T + 1)
    assert digest(torch.nn.Parameter(torch.tensor(1.0))) != digest(torch.tensor(2.0))
    assert digest({"a": torch.empty(2, device="meta")}) is None


def test_a_readers_own_state_is_not_read(tmp_path):
    with open(tmp_path / "file", "w") as closed:
        reader = Model(A)
    reader._map = B
    assert digest([reader, Weights(closed), np.dtype("f4")]) == digest([Model(A), Weights(closed), np.dtype("f4")])
    assert digest(reader)


def test_slots_are_read_and_an_opaque_part_spoils_the_whole():
    class Slotted:
        __slots__ = ("weight",)

        def __init__(self, weight):
            self.weight = weight

    assert digest(Slotted(A)) == digest(Slotted(A)) != digest(Slotted(B))
    assert digest([A, object()]) is None


def test_a_result_past_a_limit_names_the_limit(monkeypatch):
    monkeypatch.setattr(digests, "MAX_MEMBERS", 1000)
    assert "1,000 members" in digests.digest(iter(int, 1)).why_unread
    assert digest([0.5] * 1100) != digest([0.25] * 1100)


def test_the_same_values_in_torch_and_in_numpy_are_one_result():
    torch = pytest.importorskip("torch")
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    assert digest(torch.from_numpy(array)) == digest(array) != digest(torch.from_numpy(array).view(torch.int32))
