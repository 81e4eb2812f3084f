"""A header in the library's own form is read by a quicker way, which must agree with the library."""

import json
import random

import pytest

from pytest_ckptguard.validator import MalformedCheckpoint
from pytest_ckptguard.validator.safetensors import read_safetensors

safetensors = pytest.importorskip("safetensors")

A = '"a":{"dtype":"U8","shape":[2,2],"data_offsets":[0,4]}'
B = '"b.é":{"dtype":"F16","shape":[],"data_offsets":[4,6]}'
METADATA = '"__metadata__":{"format":"pt"}'


def agreed_shapes(folder, text):
    """The shapes, or None if the header is refused. Fails unless the library says the same."""
    file = folder / "model.safetensors"
    file.write_bytes(len(text.encode()).to_bytes(8, "little") + text.encode() + bytes(6))
    try:
        ours = {name: list(tensor.shape) for name, tensor in read_safetensors(folder, file.name).tensors.items()}
    except MalformedCheckpoint:
        ours = None
    try:
        theirs = {name: tensor["shape"] for name, tensor in safetensors.deserialize(file.read_bytes())}
    except safetensors.SafetensorError:
        theirs = None
    assert ours == theirs, text
    return ours


@pytest.mark.parametrize(
    ("members", "is_sound"),
    [
        ([A, B], True),
        ([B, A], True),
        ([A, B, METADATA], True),
        ([A, METADATA, B], True),
        ([A, A, B], True),
        (['"__metadata__":{"k":"1","k":"2"}', A, B], True),
        (['"__metadata__":' + json.dumps({"header": A}), A, B], True),
        ([A.replace('"a"', r'"\"a"'), B.replace("b.", r"\u0062.")], True),
        ([A.replace('"a"', '""'), B], True),
        ([METADATA, METADATA, A, B], False),
        ([A.replace('"a"', '"b.é"'), B], False),
        ([A.replace('"a"', '"__metadata__"'), B], False),
        ([A.replace('"a"', '"a\n"'), B], False),
        ([A.replace('"U8"', '"I8","dtype":"U8"'), B], False),
        ([A, B.replace("[4,", "[04,")], False),
        (['"":{' + A, B + "}"], False),
    ],
)
def test_a_header_close_to_the_usual_form(members, is_sound, tmp_path):
    assert (agreed_shapes(tmp_path, "{" + ",".join(members) + "}  ") is not None) == is_sound


def test_a_usual_header_with_one_letter_changed(tmp_path):
    usual, chance, accepted = f"{{{METADATA},{A},{B}}} ", random.Random(0), 0
    for _ in range(1000):
        at = chance.randrange(len(usual))
        text = usual[:at] + chance.choice(["", *'"\\,:{}[]0 -.\tx']) + usual[at + chance.randrange(2) :]
        accepted += agreed_shapes(tmp_path, text) is not None
    assert 50 < accepted < 500
