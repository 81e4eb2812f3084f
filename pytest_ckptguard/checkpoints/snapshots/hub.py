"""Fetching a model's configs and headers, and none of its weights, from the Hugging Face Hub."""

import io
import posixpath
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import quote

from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import import_extra
from pytest_ckptguard.validator import ftw, names
from pytest_ckptguard.validator.files import HEADER_LIMIT
from pytest_ckptguard.validator.gguf import parse_gguf
from pytest_ckptguard.validator.safetensors import parse_safetensors
from pytest_ckptguard.validator.sharded import SHARD_NAME, siblings

SCHEME = "hf://"
_ADDRESS = re.compile(rf"{SCHEME}(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<inside>.*?))?/?")
_PURPOSE = "a snapshot of a model on the Hub"
_TIMEOUT = 60
_FIRST_BLOCK = 64 << 10
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Mirror(NamedTuple):
    """A model on the disk whose files of weights are their headers and then zeros."""

    path: Path
    source: str  # its address, with the commit that was read
    left_out: list[str]


def mirror_headers(source: str, folder: Path, is_wanted: Callable[[str, int], bool]) -> Mirror:
    """Fill ``folder`` from ``hf://org/name[@revision][/path]``. ``is_wanted`` chooses the other files to fetch."""
    address = _ADDRESS.fullmatch(source)
    if not address:
        raise CheckpointError(f"an address on the Hub is {SCHEME}org/name, then @revision or /path if needed")
    repo = _Repository(address["repo"], address["revision"])
    inside = address["inside"] or ""
    is_file = inside in repo.sizes
    base = posixpath.dirname(inside) if is_file else inside
    left_out = []
    for file in _chosen_files(list(repo.sizes), inside):
        name = posixpath.relpath(file, base or ".")
        size = repo.sizes[file]
        if name.endswith((".safetensors", ".gguf")):
            _header_only(repo, file, name).write(folder / name)
        elif name.endswith(".ftw"):
            SparseFile(b"", size).write(folder / name)
        elif names.is_parsed(posixpath.basename(name)) or is_wanted(name, size):
            if size > HEADER_LIMIT:
                raise CheckpointError(f"{name} has {size:,} bytes, and the limit for JSON is {HEADER_LIMIT:,}")
            SparseFile.of(repo.fetch(file, 0, size)).write(folder / name)
        else:
            left_out.append(name)
    pinned = f"{SCHEME}{address['repo']}@{repo.commit}/{inside}".rstrip("/")
    return Mirror(folder / posixpath.basename(inside) if is_file else folder, pinned, left_out)


def _chosen_files(files: list[str], inside: str) -> list[str]:
    """The files below the path ``inside``, or the one at it, with its parts or shards."""
    if inside in files and not inside.endswith(".json"):
        chosen = siblings(inside, files) or [inside]
    elif inside in files:
        raise CheckpointError("name the folder that the index is in, not the index")
    else:
        chosen = [name for name in files if not inside or name.startswith(f"{inside}/")]
    if not chosen:
        raise CheckpointError(f"the model has no file or folder {inside}" if inside else "the model has no files")
    if not any(name.endswith((".safetensors", ".gguf", ftw.INDEX_NAME)) for name in chosen):
        raise CheckpointError(
            "it has no safetensors, GGUF or FTW files, and only those can be read by their headers. "
            "Download it, and take the snapshot of the folder"
        )
    models = {SHARD_NAME.sub(r"\g<stem>", name) for name in chosen if name.endswith(".gguf")}
    if len(models) > 2:  # more than a model and its projector
        example = next(name for name in chosen if name.endswith(".gguf"))
        raise CheckpointError(f"it has {len(models)} GGUF models; add the path of one to the address, as in /{example}")
    return chosen


def _header_only(repo: "_Repository", file: str, name: str) -> SparseFile:
    size = repo.sizes[file]
    remote = _RemoteFile(repo, file)
    stream: Any = remote
    if name.endswith(".gguf"):
        end = parse_gguf(stream, size, name).header_end
    else:
        end = parse_safetensors(stream, size, name).data_start
    return SparseFile(remote.getvalue()[:end], size)


class _Repository:
    """One commit of a model on the Hub."""

    def __init__(self, name: str, revision: str | None) -> None:
        self._hub = import_extra("huggingface_hub", "hub", _PURPOSE)
        self._utils = import_extra("huggingface_hub.utils", "hub", _PURPOSE)
        self._name = name
        api = self._hub.HfApi()
        self._endpoint = api.endpoint
        info = self._ask(lambda: api.model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT))
        self.commit: str = info.sha or revision or "main"
        self.sizes: dict[str, int] = {}
        for file in info.siblings or ():
            path = PureWindowsPath(file.rfilename)
            if not path.anchor and not any(part.startswith(".") for part in path.parts):
                self.sizes[file.rfilename] = self._size(file.rfilename) if file.size is None else file.size

    def fetch(self, file: str, start: int, end: int) -> bytes:
        """The bytes of a file from ``start`` to ``end``."""
        if start >= end:
            return b""

        def request() -> Any:
            headers = {**self._utils.build_hf_headers(), "Range": f"bytes={start}-{end - 1}"}
            response = self._utils.get_session().get(self._url(file), headers=headers, timeout=_TIMEOUT)
            self._utils.hf_raise_for_status(response)
            return response

        response = self._ask(request)
        data: bytes = response.content if response.status_code == 206 else response.content[start:end]
        if len(data) != end - start:
            raise CheckpointError(
                f"the Hub sent {len(data)} bytes of {file}, not the {end - start} that were asked for"
            )
        return data

    def _url(self, file: str) -> str:
        return f"{self._endpoint}/{self._name}/resolve/{quote(self.commit, safe='')}/{quote(file)}"

    def _size(self, file: str) -> int:
        """A mirror of the Hub may list files without their sizes."""
        return int(self._ask(lambda: self._hub.get_hf_file_metadata(self._url(file), timeout=_TIMEOUT)).size)

    def _ask(self, request: Callable[[], Any]) -> Any:
        """Make a request, and turn its failure into a message."""
        try:
            return request()
        except self._utils.GatedRepoError:
            cause = f"the model is gated; accept its terms on its page, then {_LOG_IN}"
        except self._utils.RepositoryNotFoundError:
            cause = f"the Hub has no model {self._name}, or it is private; check the name, or {_LOG_IN}"
        except self._utils.RevisionNotFoundError:
            cause = f"the model {self._name} has no such revision"
        except self._utils.HFValidationError as error:
            cause = str(error)
        except self._utils.HfHubHTTPError as error:
            status = error.response.status_code
            advice = f"; the model may be missing, gated or private: check the name, or {_LOG_IN}"
            cause = f"the Hub answered with the status {status}{advice if status in (401, 403, 404) else ''}"
        except Exception as error:  # the classes of network errors depend on huggingface_hub's version
            cause = f"the Hub cannot be reached at {self._endpoint}: {error}"
        raise CheckpointError(cause)


class _RemoteFile(io.BytesIO):
    """The start of a file on the Hub, which grows as a parser reads on. Each request doubles it."""

    def __init__(self, repo: _Repository, file: str) -> None:
        super().__init__()
        self._repo, self._file = repo, file
        self._held = 0

    def read(self, count: int | None = 0, /) -> bytes:
        position = self.tell()
        needed = position + (count or 0)
        if needed > self._held:
            end = min(max(needed, 2 * self._held, _FIRST_BLOCK), self._repo.sizes[self._file])
            self.seek(self._held)
            self._held += self.write(self._repo.fetch(self._file, self._held, end))
            self.seek(position)
        return super().read(count)
