"""llama.cpp must load every valid variant of a model, and refuse a file that is cut short or lacks a tensor."""

import pytest
from pytest_ckptguard import run_program

import tiny_llama


@pytest.fixture(scope="session")
def valid_checkpoint(tmp_path_factory):
    return tiny_llama.write(tmp_path_factory.mktemp("llama") / "tiny.gguf")


@pytest.mark.malformed_checkpoints(groups=["file", "tensor-missing"], optimized=False)
@pytest.mark.valid_variants(groups=["valid"], optimized=False)
def test_llama_cpp(checkpoint):
    run_program(["llama-simple", "-m", checkpoint, "-n", "4", "a"])
