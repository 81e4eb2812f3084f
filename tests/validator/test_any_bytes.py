"""Any bytes give a result or MalformedCheckpoint, and a header cannot make the validator work or allocate much."""

import random
import struct
import sys
import tracemalloc

import pytest
from fuzz_targets import TARGETS, outcome, with_odd_json

from pytest_ckptguard.validator import MalformedCheckpoint, validate

ROUNDS = 160
MEMORY_BOUND = 2 << 20
CALL_BOUND = 50_000  # time is bounded by a count of calls, which a busy machine does not change
EXTREMES = (0, 1, 2**31, 2**32 - 1, 10**8, 2**63, 2**64 - 1)


def damaged(data, chance):
    odd = with_odd_json(data, chance) if chance.random() < 0.6 else None
    if odd:
        return odd
    at = (
        chance.choice((1, 1, -1)) * chance.randrange(min(len(data), 700)) % len(data)
    )  # a zip file is read from its end
    pieces = (chance.randbytes(chance.randint(1, 3)), struct.pack("<Q", chance.choice(EXTREMES)))
    piece = chance.choice(pieces)
    return chance.choice((data[:at], data[:at] + piece + data[at:], data[:at] + piece + data[at + len(piece) :]))


def bounded(action):
    """The action's result, once it is known to have kept to both bounds."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        result = action()
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert calls < CALL_BOUND
    assert peak < MEMORY_BOUND
    return result


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_files_give_a_result_or_one_short_printable_line(target, tmp_path):
    files = TARGETS[target](tmp_path)
    assert validate(tmp_path).weights
    chance = random.Random(target)

    def try_one():
        file = chance.choice(files)
        return outcome(tmp_path, file, damaged(file.read_bytes(), chance), strict=chance.random() < 0.5)

    messages = [bounded(try_one) if number % 4 == 0 else try_one() for number in range(ROUNDS)]
    refusals = [message for message in messages if message]
    assert len(refusals) > ROUNDS // 10
    assert [message for message in refusals if not message.isprintable() or len(message) > 1500] == []


def gguf_array(item_type, count):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + struct.pack("<IIQ", 9, item_type, count)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("model.safetensors", struct.pack("<Q", 100_000_001) + b"{"),
        ("model.gguf", gguf_array(0, 100_000_001)),
        ("model.gguf", gguf_array(8, 13_000_000)),
        ("model.gguf", b"GGUF" + struct.pack("<IQQ", 3, 4_500_000, 0)),
        ("config.json", b"{"),
        ("model.safetensors.index.json", b"{"),
        ("freetoken_weight.json", b"{"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_past_the_limit_is_refused_unread(name, head, tmp_path):
    with open(tmp_path / name, "wb") as file:
        file.write(head)
        file.truncate(110_000_000)

    def refusal():
        with pytest.raises(MalformedCheckpoint) as raised:
            validate(tmp_path / name)
        return str(raised.value)

    assert "the limit" in bounded(refusal)
