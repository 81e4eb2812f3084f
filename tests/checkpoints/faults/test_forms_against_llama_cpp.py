"""Every form of a GGUF file is the same model to llama.cpp, unless it declines the form."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from case_runner import cases_of, copy_of, outcome

from pytest_ckptguard.checkpoints.faults.tensors import replacing
from pytest_ckptguard.checkpoints.parts.probes import changed_tensor

pytest.importorskip("gguf")
pytestmark = pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp")

TINY_LLAMA = Path(__file__).parents[3] / "examples/llama_cpp/tiny_llama.py"


def generated(path):
    command = ["llama-simple", "-m", path, "-n", "12", "a cab"]
    return subprocess.run(command, check=True, capture_output=True, timeout=60).stdout


@pytest.mark.parametrize("quantised", [None, "Q8_0"])
def test_llama_cpp_generates_the_same_or_declines(quantised, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")  # its threads spin while other tests hold the cores
    model = runpy.run_path(str(TINY_LLAMA))["write"](tmp_path / "tiny.gguf")
    if quantised:
        quantize = Path(shutil.which("llama-simple")).resolve().with_stem("llama-quantize")
        subprocess.run([quantize, model, tmp_path / "small.gguf", quantised], check=True, capture_output=True)
        model = tmp_path / "small.gguf"
    copy = copy_of(model, tmp_path)
    cases, found = cases_of(copy, "forms"), {}
    plain = generated(model)
    for case in cases.values():
        if not case.expected.replaces:
            expected = outcome(copy, case.control, generated, tmp_path) if case.control else plain
            result = outcome(copy, case.write, generated, tmp_path)
            found[case.id] = "declined" if isinstance(result, Exception) else "same" if result == expected else "other"
    assert "other" not in found.values()
    lenient = ("bool-2", "key-not-ascii", "key-too-long", *(["no-quantization-version"] if quantised else []))
    assert {found[f"forms/{name}"] for name in lenient} == {"same"}
    assert {found[f"forms/{name}"] for name in ("padded-heads:doubled", "rope-factors", "per-layer-counts")} == {"same"}
    if not quantised:  # the text shows a change to the attention
        assert found["forms/kv-heads:ungrouped"] == "same"
        values = {name: changed_tensor(t) for name, t in copy.structure.tensors.items() if "attn_v" in name}
        assert outcome(copy, replacing(copy, values), generated, tmp_path) != plain
