"""Fetching a model's configs and headers, and none of its weights, from the Hugging Face Hub."""

import base64
import io
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from pytest_ckptguard.checkpoints.snapshots.chosen_files import is_binary, is_included, is_known_config
from pytest_ckptguard.checkpoints.snapshots.sparse import SparseFile
from pytest_ckptguard.errors import CheckpointError
from pytest_ckptguard.formats.base import import_extra
from pytest_ckptguard.validator import ftw, names
from pytest_ckptguard.validator.files import HEADER_LIMIT
from pytest_ckptguard.validator.gguf import parse_gguf
from pytest_ckptguard.validator.safetensors import parse_safetensors
from pytest_ckptguard.validator.sharded import siblings

SCHEME = "hf://"
# As in huggingface_hub, the revisions of pull requests and of conversions need no escape for their slashes.
_ADDRESS = re.compile(
    rf"{SCHEME}(models/)?(?!(datasets|spaces|buckets)/)(?P<repo>[\w.-]+/[\w.-]+)"
    r"(@(?P<revision>refs/(pr/\d+|convert/[\w.-]+)|[^/]+))?(/(?P<inside>.*?))?/?"
)
_PURPOSE = "a snapshot of a model on the Hub"
_TIMEOUT = 60
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)  # older releases of huggingface_hub retry fewer by default
_FIRST_WAIT = 0.25  # seconds; it doubles for each of five retries, unless the Hub says how long to wait
_FIRST_BLOCK = 64 << 10
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Mirror(NamedTuple):
    """A model on the disk whose files of weights are their headers and then zeros."""

    path: Path
    source: str  # its address, with the commit that was read
    left_out: list[str]


def mirror_headers(source: str, folder: Path, include: Sequence[str]) -> Mirror:
    """Fill ``folder`` from ``hf://org/name[@revision][/path]``, with the configs and the files of ``include``."""
    address = _ADDRESS.fullmatch(source)
    if not address:
        raise CheckpointError(f"a model's address on the Hub is {SCHEME}org/name, then @revision or /path if needed")
    with _login_as_header() as login:
        repo = _Repository(address["repo"], login)
        inside = repo.open(unquote(address["revision"] or ""), address["inside"] or "")
        is_file = inside in repo.files
        base = posixpath.dirname(inside) if is_file else inside
        chosen = set(_chosen_files(repo.files, inside))
        left_out = []
        for file in repo.files:
            name = posixpath.relpath(file, base or ".")
            is_named = is_included(name, include) and not is_binary(name) and not name.startswith("../")
            if file not in chosen and not is_named:
                continue
            if name.endswith((".safetensors", ".gguf")):
                _header_only(repo, file, name).write(folder / name)
            elif name.endswith(".ftw"):
                SparseFile(b"", repo.size(file)).write(folder / name)
            elif is_named or is_known_config(name) or names.is_parsed(posixpath.basename(name)):
                _whole(repo, file, name).write(folder / name)
            else:
                left_out.append(name)
    pinned = f"{SCHEME}{address['repo']}@{quote(repo.commit, safe='')}/{inside}".rstrip("/")
    return Mirror(folder / posixpath.basename(inside) if is_file else folder, pinned, left_out)


@contextmanager
def _login_as_header() -> Iterator[dict[str, str]]:
    """Move the login in HF_ENDPOINT into a header, since huggingface_hub puts URLs in its warnings and errors."""
    constants: Any = import_extra("huggingface_hub.constants", "hub", _PURPOSE)
    endpoint = constants.ENDPOINT
    parts = re.fullmatch(r"(\w+://)?(.*)@(.*)", endpoint, re.DOTALL)
    if not parts:
        yield {}
        return
    login = unquote_to_bytes(parts[2] if ":" in parts[2] else f"{parts[2]}:")
    constants.ENDPOINT = (parts[1] or "") + parts[3]
    try:
        yield {"authorization": f"Basic {base64.b64encode(login).decode()}"}
    finally:
        constants.ENDPOINT = endpoint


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
    models = {names.SHARD_NAME.sub(r"\g<stem>", name) for name in chosen if name.endswith(".gguf")}
    if len(models) > 2:  # more than a model and its projector
        example = next(name for name in chosen if name.endswith(".gguf"))
        raise CheckpointError(f"it has {len(models)} GGUF models; add the path of one to the address, as in /{example}")
    return chosen


def _whole(repo: "_Repository", file: str, name: str) -> SparseFile:
    size = repo.size(file)
    if size > HEADER_LIMIT:
        raise CheckpointError(f"{name} has {size:,} bytes, and the limit for a snapshot is {HEADER_LIMIT:,}")
    return SparseFile.of(repo.fetch(file, 0, size))


def _header_only(repo: "_Repository", file: str, name: str) -> SparseFile:
    size = repo.size(file)
    remote = _RemoteFile(repo, file)
    stream: Any = remote
    if name.endswith(".gguf"):
        end = parse_gguf(stream, size, name).header_end
    else:
        end = parse_safetensors(stream, size, name).data_start
    return SparseFile(remote.getvalue()[:end], size)


class _NoSuchRevision(CheckpointError):
    """The model exists, and the revision does not."""


class _Repository:
    """One commit of a model on the Hub.

    ``HfApi.model_info`` does not retry. ``HfFileSystem`` does not either until it reads a file, and it takes a whole
    file for the range that it asked for if a mirror ignores ranges. So the requests are made with ``http_backoff``.
    """

    def __init__(self, name: str, login: dict[str, str]) -> None:
        self._hub = import_extra("huggingface_hub", "hub", _PURPOSE)
        self._utils = import_extra("huggingface_hub.utils", "hub", _PURPOSE)
        self._name = name
        self._endpoint = self._hub.constants.ENDPOINT
        self._headers = {**self._utils.build_hf_headers(), **login}
        self._sizes: dict[str, int | None] = {}
        self.commit = ""

    @property
    def files(self) -> list[str]:
        """The path of every file that is not hidden."""
        return list(self._sizes)

    def open(self, revision: str, inside: str) -> str:
        """List the files of a revision. Return ``inside``, less any start of it that is the end of a branch's name."""
        while True:
            try:
                self._list(revision)
            except _NoSuchRevision:
                if not revision or not inside:
                    raise
                word, _, inside = inside.partition("/")
                revision = f"{revision}/{word}"
            else:
                return inside

    def size(self, file: str) -> int:
        """Return the file's size, which a mirror of the Hub may not have listed."""
        size = self._sizes[file]
        if size is None:
            with self._explained(file):
                found = self._hub.get_hf_file_metadata(self._url(file), timeout=_TIMEOUT, headers=self._headers)
            if found.size is None:
                raise CheckpointError(f"the Hub does not tell the size of {file}")
            size = self._sizes[file] = int(found.size)
        return size

    def fetch(self, file: str, start: int, end: int) -> bytes:
        """Return the bytes of a file from ``start`` to ``end``, or to its end if the server ignores ranges."""
        if start >= end:
            return b""
        with self._explained(file):
            response = self._get(self._url(file), {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"})
        is_range = response.status_code == 206
        data: bytes = response.content if is_range else response.content[start:]
        expected = (end if is_range else self.size(file)) - start
        if len(data) != expected:
            raise CheckpointError(f"the Hub sent {len(data)} bytes of {file}, not the {expected} that were asked for")
        return data

    def _list(self, revision: str) -> None:
        url = f"{self._endpoint}/api/models/{self._name}"
        if revision:
            url += f"/revision/{quote(revision, safe='')}"
        with self._explained(revision):
            response = self._get(f"{url}?blobs=true", {})
        try:
            listing = response.json()
            self.commit = str(listing.get("sha") or revision or "main")
            for file in listing.get("siblings") or ():
                path, size = PureWindowsPath(file["rfilename"]), file.get("size")
                if not path.anchor and not any(part.startswith(".") for part in path.parts):
                    self._sizes[file["rfilename"]] = None if size is None else int(size)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise CheckpointError(f"{self._endpoint} did not answer with a list of files; check HF_ENDPOINT") from None

    def _url(self, file: str) -> str:
        return f"{self._endpoint}/{self._name}/resolve/{quote(self.commit, safe='')}/{quote(file)}"

    def _get(self, url: str, headers: dict[str, str]) -> Any:
        response = self._utils.http_backoff(
            "GET",
            url,
            headers=self._headers | headers,
            timeout=_TIMEOUT,
            base_wait_time=_FIRST_WAIT,
            retry_on_status_codes=_RETRIED_STATUSES,
        )
        self._utils.hf_raise_for_status(response)
        return response

    @contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        """Turn the failure of a request for the revision or the file ``wanted`` into a message."""
        try:
            yield
        except self._utils.GatedRepoError:
            cause = f"the model is gated; accept its terms on its page, then {_LOG_IN}"
        except self._utils.RepositoryNotFoundError:
            cause = f"the Hub has no model {self._name}, or it is private; check the name, or {_LOG_IN}"
        except self._utils.RevisionNotFoundError:
            raise _NoSuchRevision(f"the model {self._name} has no such revision as {wanted}") from None
        except self._utils.EntryNotFoundError:
            cause = f"the Hub lists {wanted}, and does not have it"
        except self._utils.DisabledRepoError:
            cause = f"the Hub has disabled access to {self._name}"
        except self._utils.OfflineModeIsEnabled:
            cause = "HF_HUB_OFFLINE forbids requests; unset it, or take the snapshot of a downloaded folder"
        except Exception as error:  # the classes of network and HTTP errors depend on huggingface_hub's version
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"the Hub answered with the status {status}"
            if status is None:
                cause = f"the Hub cannot be reached at {self._endpoint}: {error}"
            elif status in _RETRIED_STATUSES:
                cause += "; try again later"
            elif status in (401, 403, 404):
                cause += f"; the model may be missing, gated or private: check the name, or {_LOG_IN}"
        else:
            return
        raise CheckpointError(cause) from None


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
            end = min(max(needed, 2 * self._held, _FIRST_BLOCK), self._repo.size(self._file))
            self.seek(self._held)
            self._held += self.write(self._repo.fetch(self._file, self._held, end))
            self.seek(position)
        return super().read(count)
