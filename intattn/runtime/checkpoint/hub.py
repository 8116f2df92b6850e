"""Finding a checkpoint's files: in a folder, in the Hugging Face cache, or on the hub."""

import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...files import one_line, read_json_object, read_text

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,3}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


class Folder:
    """Files on disk."""

    commit: str | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def find(self, filename: str) -> Path | None:
        path = self.path / filename
        return path if path.is_file() else None

    def stamp(self, path: Path) -> str:
        """Changes whenever the file does. The change time catches a copy that keeps the modification time."""
        status = path.stat()
        return f"{path}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class Snapshot(Folder):
    """One commit of a hub repository. Only what the cache cannot answer reaches huggingface_hub and the network."""

    commit: str

    def __init__(self, name: str, revision: str) -> None:
        self._name = name
        self._repository = _cache_folder() / f"models--{name.replace('/', '--')}"
        reference = self._repository / "refs" / revision
        self.commit = read_text(reference).strip() if reference.is_file() else revision
        snapshots = self._repository / "snapshots"
        if not (_COMMIT.fullmatch(self.commit) and (snapshots / self.commit / "config.json").is_file()):
            config = self._download("config.json", revision, optional=False)
            if config is None:
                raise ValueError(f"model {name!r} has no config.json")
            self.commit = config.parent.name
        super().__init__(snapshots / self.commit)

    def find(self, filename: str) -> Path | None:
        path = super().find(filename)
        if path or self._known_absent(filename):
            return path
        if self._listing is None:
            return self._download(filename, self.commit, optional=not filename.endswith(".safetensors"))
        if filename in self._listing:
            return self._download(filename, self.commit, optional=False)
        with suppress(OSError):  # the marker only saves the next run a request
            self._absence_marker(filename).parent.mkdir(parents=True, exist_ok=True)
            self._absence_marker(filename).touch()
        return None

    def stamp(self, path: Path) -> str:
        return f"{self.commit}:{path.name}:{path.stat().st_size}"

    @cached_property
    def _listing(self) -> list[str] | None:
        """The commit's files, if the hub lists them. Through a mirror, a missing file can look like an outage."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self._name, revision=self.commit)
        except Exception:  # offline, or a mirror without listings: each file is then asked for by name
            return None

    def _absence_marker(self, filename: str) -> Path:
        return self._repository / ".no_exist" / self.commit / filename

    def _known_absent(self, filename: str) -> bool:
        """The cache notes a missing file either by a marker or by a listing of the whole commit."""
        if self._absence_marker(filename).exists():
            return True
        try:
            listing = read_json_object(self._repository / "trees" / f"{self.commit}.json").get("files")
        except ValueError:
            return False
        return isinstance(listing, dict) and "config.json" in listing and filename not in listing

    def _download(self, filename: str, revision: str, *, optional: bool) -> Path | None:
        """None if the commit lacks the file, or if it is optional and the hub is out of reach."""
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self._name, filename, revision=revision, cache_dir=self._repository.parent))
        except errors.LocalEntryNotFoundError:
            if optional:
                return None
            cause = f"{filename} of revision {revision!r} is not cached, and the hub is unreachable or refused it"
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            cause = "it is gated: accept its terms on huggingface.co and set HF_TOKEN"
        except errors.RevisionNotFoundError:
            cause = f"it has no revision {revision!r}"
        except errors.RepositoryNotFoundError:
            cause = "no such folder, and no such model on the hub (a private one needs HF_TOKEN)"
        except Exception as error:  # the HTTP library, and so its errors, differ between huggingface_hub versions
            cause = f"fetching {filename} failed: {one_line(error)}"
        raise ValueError(f"cannot load model {self._name!r}: {cause}")


def _cache_folder() -> Path:
    """Where huggingface_hub keeps models, worked out here because importing it is slow."""
    setting = os.environ.get
    home = setting("HF_HOME") or os.path.join(setting("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = setting("HF_HUB_CACHE") or setting("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def locate(name: str, revision: str | None) -> Folder:
    """A folder of that name if there is one, else the hub repository."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise ValueError(f"revision applies to hub models only, and {name!r} is a folder")
        return Folder(Path(path).resolve())
    if os.path.exists(path):
        raise ValueError(f"cannot load model {name!r}: it is a file, not a checkpoint folder")
    if not _HUB_NAME.fullmatch(name):
        raise ValueError(f"cannot load model {name!r:.200}: no such folder, and not a hub name")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ValueError(f"revision must be a branch, a tag or a commit hash, not {revision!r:.60}")
    return Snapshot(name, revision or "main")
