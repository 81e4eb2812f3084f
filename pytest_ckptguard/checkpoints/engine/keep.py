"""Write a bad case's files where the user can look at them."""

import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ckptguard.checkpoints.faults.case import Case, MustCompute
from pytest_ckptguard.checkpoints.model.outputs import compared_columns
from pytest_ckptguard.errors import CkptguardError
from pytest_ckptguard.support.scratch import remove_tree

EXPECTED_OUTPUT = "expected-output.npz"
_MAX_NAME = 100


def keep_case(case: Case, folder: Path, owner: tuple[str, ...], scratch: Path) -> Path:
    """Write the case under ``folder``, and return the path to load. ``owner`` names the test, family and mode."""
    target = folder.joinpath(*map(_file_name, (*owner, case.id)))
    written = scratch / "kept"
    written.mkdir()
    try:
        path = case.write(written)  # anew, since the loader may have changed the first
        for earlier in (target / entry.name for entry in written.iterdir()):  # what the user put beside them stays
            if earlier.is_dir() and not earlier.is_symlink():
                remove_tree(earlier)
            else:
                earlier.unlink(missing_ok=True)
        # A copy: the case's own files are links to those of other cases.
        shutil.copytree(written, target, symlinks=True, dirs_exist_ok=True)
        if isinstance(case.expected, MustCompute):
            _write_expected(case.expected, target / EXPECTED_OUTPUT)
        return target / path.relative_to(written)
    except OSError as error:
        raise CkptguardError(f"--ckptguard-keep: {target} cannot be written: {error}") from None
    finally:
        remove_tree(written)


def _write_expected(expected: MustCompute, file: Path) -> None:
    """Write the token ids and the outputs of transformers, with a row for each input."""
    count = len(expected.inputs.long)
    arrays: dict[str, Any] = {"token_ids": expected.inputs.long, "short_token_ids": expected.inputs.short}
    for kind, width in expected.siblings.widths:
        outputs = expected.sibling.outputs[kind]
        arrays |= {kind: outputs[:count], f"short_{kind}": outputs[count:]}
        if outputs[0].shape[-1] < width:
            arrays[f"{kind}_columns"] = np.arange(width)[compared_columns(width)]
    np.savez(file, **arrays)


def _file_name(text: str) -> str:
    """Make a file name that is safe on every system, and different for different texts."""
    if re.fullmatch(r"\w[\w-]{0,80}", text, re.ASCII):
        return text
    safe = re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).lstrip(".")
    return f"{safe[:_MAX_NAME]}-{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
