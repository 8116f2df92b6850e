"""Finding a model's or an adapter's files: in a folder, or through huggingface_hub and its cache."""

import ctypes
import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from ...quoting import one_line

Kind = Literal["model", "adapter"]
CONFIG_FILES: dict[Kind, str] = {"model": "config.json", "adapter": "adapter_config.json"}

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,3}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_API_SECONDS = 10


class UnknownFileError(ValueError):
    """Neither the cache nor the hub says whether a commit has some file."""


class Folder:
    """Files on disk, under the name that the user gave."""

    commit: str | None = None

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self._path = path

    @property
    def place(self) -> str:
        """The same however it is spelled, and whatever its files hold."""
        return str(self._path)

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        return path if path.is_file() else None

    def at_hand(self, filename: str) -> bool:
        """Whether the file is there without a request."""
        return self.find(filename) is not None

    def filenames(self) -> list[str]:
        """Those that can be learned. They serve to explain a refusal."""
        return [path.name for path in self._path.glob("*")]

    def stamp(self, filenames: Iterable[str]) -> str:
        """Changes whenever one of the files does. The change time catches a copy that keeps the modification time."""
        statuses = {path: path.stat() for name in sorted(filenames) if (path := self.find(name))}
        return " ".join(f"{path}:{s.st_size}:{s.st_mtime_ns}:{_change_time(path)}" for path, s in statuses.items())


def _change_time(path: Path) -> int:
    if sys.platform == "win32":  # where st_ctime is the time of creation
        import msvcrt

        times = (ctypes.c_int64 * 5)()  # a FILE_BASIC_INFO, which is class 0
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times))
        return times[3]
    return path.stat().st_ctime_ns


class Snapshot(Folder):
    """One commit of a hub repository. Only what huggingface_hub's cache cannot answer reaches the network."""

    commit: str

    def __init__(self, name: str, revision: str, kind: Kind) -> None:
        self.name = name
        self._kind, self._revision = kind, revision
        self._api_error: Exception | None = None
        self.commit = revision if _COMMIT.fullmatch(revision) else self._resolve()

    def find(self, filename: str) -> Path | None:
        """None only if the commit is known to lack the file."""
        if path := self._cached(filename, self.commit):
            return path
        if self._known_absent(filename):
            return None
        listing = self._listing
        if self._known_absent(filename):  # the listing has reached the cache
            return None
        try:
            return self._download(filename, self.commit)
        except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub versions
            # Through a mirror a missing file can look like an outage, so the listing has the last word.
            absent = _is_missing_file(error) if listing is None else filename not in listing
            if absent:
                return None
            refusal = UnknownFileError if listing is None and filename not in self._cached_listing() else ValueError
            raise refusal(self._explain(error, filename)) from None

    def at_hand(self, filename: str) -> bool:
        return self._cached(filename, self.commit) is not None

    def filenames(self) -> list[str]:
        return self._cached_listing() or self._listing or []

    @property
    def place(self) -> str:
        return f"{self.name}@{self.commit}"

    def stamp(self, filenames: Iterable[str] = ()) -> str:
        return self.place

    def _resolve(self) -> str:
        """The commit of a branch or tag. The cache's answer is taken, however old."""
        filename = CONFIG_FILES[self._kind]
        try:
            return (self._cached(filename, self._revision) or self._download(filename, self._revision)).parent.name
        except Exception as error:
            # With the commit, the files that it does have can explain what is wrong.
            if _response_error(error) and (info := self._info(self._revision)):
                return info.sha
            raise ValueError(self._explain(error, filename)) from None

    def _cached(self, filename: str, revision: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        path = try_to_load_from_cache(self.name, filename, revision=revision)
        return Path(path) if isinstance(path, str) else None

    def _known_absent(self, filename: str) -> bool:
        """The cache notes a missing file either by itself or in a listing of the whole commit."""
        from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache  # exported, despite its name

        if try_to_load_from_cache(self.name, filename, revision=self.commit) is _CACHED_NO_EXIST:
            return True
        listing = self._cached_listing()
        return bool(listing) and filename not in listing

    def _cached_listing(self) -> list[str]:
        try:
            from huggingface_hub import get_cached_repo_tree

            return [file.path for file in get_cached_repo_tree(self.name, revision=self.commit)]
        except Exception:  # none is cached; or huggingface_hub is older than 1.23, as transformers 4 requires
            return []

    @cached_property
    def _listing(self) -> list[str] | None:
        """The commit's files, if the hub lists them. Fetching a snapshot of one small file caches the listing."""
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class NoBar(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        info, filename = self._info(self.commit), CONFIG_FILES[self._kind]
        if info is None or not info.siblings:
            return None
        listing = [file.rfilename for file in info.siblings]
        if filename in listing:
            with suppress(Exception):  # it only saves later requests
                snapshot_download(self.name, revision=self.commit, allow_patterns=filename, tqdm_class=NoBar)
        return listing

    def _info(self, revision: str) -> Any:
        """None if the hub's API gives no answer: some mirrors serve files only. It is asked once, without retries."""
        from huggingface_hub import model_info

        try:
            return model_info(self.name, revision=revision, timeout=_API_SECONDS)
        except Exception as error:
            self._api_error = error
            return None

    def _download(self, filename: str, revision: str) -> Path:
        from huggingface_hub import hf_hub_download

        # A hub that gave no response at all is not asked again, since each file would wait out its retries.
        unreachable = self._api_error is not None and not _response_error(self._api_error)
        return Path(hf_hub_download(self.name, filename, revision=revision, local_files_only=unreachable))

    def _explain(self, error: Exception, filename: str) -> str:
        from huggingface_hub import errors

        answer = _response_error(error)
        if isinstance(answer, errors.GatedRepoError):
            cause = "it is gated: accept its terms on huggingface.co and set HF_TOKEN"
        elif isinstance(answer, errors.RevisionNotFoundError):
            cause = f"it has no revision {self._revision!r}"
        elif isinstance(answer, errors.RepositoryNotFoundError):
            cause = f"no such folder, and no such {self._kind} on the hub (a private one needs HF_TOKEN)"
        elif answer:
            # A file is first asked for by HEAD, whose response has no body to give a reason in.
            reason = answer.server_message or getattr(self._api_error, "server_message", None)
            status = answer.response.status_code
            remedy = {401: "check HF_TOKEN", 403: "check HF_TOKEN and HF_ENDPOINT", 404: "check the name"}
            cause = f"the hub answered {status} for {filename}" + (f", saying {reason!r:.200}" if reason else "")
            cause += f"; {remedy.get(status, 'try again later')}, or load it from a folder"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            cause = (
                f"{filename} of revision {self._revision!r} is not cached or known to be absent, "
                "and the hub is unreachable: load it once online"
            )
        else:
            cause = f"fetching {filename} failed: {one_line(error)}"
        return f"cannot load {self._kind} {self.name!r}: {cause}"


class Subfolder(Folder):
    """Only for finding files. Its parent stamps them."""

    def __init__(self, parent: Folder, path: str) -> None:
        self.name, self.commit = parent.name, parent.commit
        self._parent, self._prefix = parent, f"{path}/"

    def find(self, filename: str) -> Path | None:
        return self._parent.find(self._prefix + filename)

    def at_hand(self, filename: str) -> bool:
        return self._parent.at_hand(self._prefix + filename)

    def filenames(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._parent.filenames() if name.startswith(self._prefix)]


def _response_error(error: Exception) -> Any:
    """The HTTP error that `error` is or wraps; None if no server answered."""
    from huggingface_hub.errors import HfHubHTTPError

    links = (link for link in (error, error.__cause__) if isinstance(link, HfHubHTTPError))
    return next((link for link in links if link.response is not None), None)


def _is_missing_file(error: Exception) -> bool:
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    answer = _response_error(error)
    if answer is None or isinstance(answer, RepositoryNotFoundError | RevisionNotFoundError):
        return False
    return answer.response.status_code == 404


def locate(name: str, revision: str | None, kind: Kind = "model") -> Folder:
    """A folder of that name if there is one, else the hub repository."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise ValueError(f"revision applies to hub {kind}s only, and {name!r} is a folder")
        return Folder(name, Path(path).resolve())
    if os.path.exists(path):
        raise ValueError(f"cannot load {kind} {name!r}: it is a file; name the folder that holds {CONFIG_FILES[kind]}")
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"cannot load {kind} {name!r:.200}: no such folder, and not a hub name")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ValueError(f"revision must be a branch, a tag or a commit hash, not {revision!r:.60}")
    return Snapshot(name, revision or "main", kind)
