"""Finds a model's files: in a folder, in the hub's cache, or by downloading them.

A source is a folder, a file, or a name on the hub: `owner/model[:QUANT][@REVISION]`.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from unmask.errors import UnmaskError
from unmask.families import SMALL_FILES, family_of
from unmask.families.config import Config
from unmask.loading import gguf_names, hub_cache
from unmask.loading.download import Needs, download, partial_files
from unmask.storage import read_json

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLE = "pytorch_model.bin"  # it is fetched only for a family that is published no other way
_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_S = 15

_may_download = ContextVar("may_download", default=True)


class HubName(NamedTuple):
    repository: str
    quantisation: str
    revision: str

    @classmethod
    def of(cls, source: str | Path) -> "HubName":
        name, _, revision = str(source).partition("@")
        repository, _, quantisation = name.partition(":")
        return cls(repository, quantisation, revision or "main")

    @property
    def cache(self) -> Path:
        return hub_cache.root() / f"models--{self.repository.replace('/', '--')}"

    def snapshot(self) -> Path | None:
        """The revision's folder in the cache, however little it holds."""
        commit = self.revision
        with contextlib.suppress(OSError):
            commit = (self.cache / "refs" / self.revision).read_text().strip()
        folder = self.cache / "snapshots" / commit
        return folder if _COMMIT.fullmatch(commit) and folder.is_dir() else None


def is_folder(source: str | Path) -> bool:
    return os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112  (unlike pathlib's, these never raise)


def is_local(source: str | Path) -> bool:
    return os.path.exists(os.path.expanduser(source))  # noqa: PTH110, PTH111


def name_of(source: str | Path) -> str:
    """What a model in a folder or on the hub is called."""
    return Path(source).expanduser().resolve().name if is_folder(source) else str(source).partition("@")[0]


@contextlib.contextmanager
def without_downloads() -> Iterator[None]:
    """Within it, this thread makes do with the cache."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def model_folder(source: str | Path) -> Path:
    """The folder that holds all of a model but, so far, its weights. A model that is cached whole needs no network."""
    if is_folder(source):
        folder = Path(source).expanduser()
        if (folder / "config.json").is_file():
            return folder
        if file := min(folder.glob("*.gguf"), default=None):
            raise UnmaskError(f"{folder} holds GGUF files and no config.json; name one of them, such as {file}.")
        raise UnmaskError(f"{folder} holds no config.json; name a model's own folder.")
    name = HubName.of(source)
    with _explained(name):
        cached = name.snapshot()
    if not cached or not _can_run(cached):
        return _with_small_files(name)
    if not all(_is_settled(cached, file_name) for file_name in SMALL_FILES):  # another program fetched what it needed
        with contextlib.suppress(UnmaskError):
            _with_small_files(name._replace(revision=cached.name))
    return cached


def gguf_file(source: str | Path) -> Path | None:
    """The file that is named, or that of `REPO:QUANT`, with all its parts beside it. None for any other source."""
    if is_local(source):
        return None if is_folder(source) else Path(source).expanduser()
    name = HubName.of(source)
    if not name.quantisation or Path(source).is_absolute():
        if str(source).lower().endswith(".gguf"):
            raise UnmaskError(f"There is no file {source}; check the path, or name one on the hub as REPO:QUANT.")
        return None
    with _explained(name):
        if (snapshot := name.snapshot()) and (parts := gguf_names.parts_of(name.quantisation, _held(snapshot))):
            return snapshot / parts[0]
        commit, published = _listing(name)
        if not (parts := gguf_names.parts_of(name.quantisation, published)):
            raise UnmaskError(f"{name.repository} has no {name.quantisation}; {_gguf_choices(name, published)}.")
        snapshot = _begin_snapshot(name, commit)
        download(name.repository, snapshot, parts, None)
        return snapshot / parts[0]


def single_file(source: str | Path, *file_names: str) -> Path:
    """A file that is named directly, or the first of `file_names` that a folder or a hub repository holds."""
    if is_folder(source):
        paths = [Path(source).expanduser() / file_name for file_name in file_names]
        return next((path for path in paths if path.exists()), paths[0])
    if is_local(source):
        return Path(source).expanduser()
    name = HubName.of(source)
    with _explained(name):
        from huggingface_hub import hf_hub_download

        if snapshot := name.snapshot():
            for file_name in file_names:
                if (snapshot / file_name).exists():
                    return snapshot / file_name
        commit, published = _listing(name)
        if not (found := [file_name for file_name in file_names if file_name in published]):
            raise UnmaskError(f"{name.repository} holds no {file_names[0]}; check the name.")
        _begin_snapshot(name, commit)
        return Path(hf_hub_download(name.repository, found[0], revision=commit))


def weight_files(
    source: str | Path, folder: Path, beside: Sequence[str] = (), needs: Needs | None = None
) -> list[Path]:
    """The weights in a model's folder, downloaded if need be. `beside` are further files that its family reads."""
    names = _weight_names(folder)
    # The main weights come last: their presence then shows that every other file is there too.
    missing = [name for name in (*beside, *names) if not (folder / name).exists()]
    if missing and not is_folder(source):
        name = HubName.of(source)._replace(revision=folder.name)
        with _explained(name):
            if _listing(name)[1].issuperset(missing):
                download(name.repository, folder, missing, needs)
    if names == [_WEIGHTS] and not (folder / _WEIGHTS).exists():
        raise UnmaskError(f"{source} holds no {_WEIGHTS}; pickled weights are never opened, so convert them first.")
    return [folder / name for name in (*names, *beside)]


def current_commit(source: str) -> str:
    """What the source's revision is on the hub now, whatever the cache holds."""
    name = HubName.of(source)
    with _explained(name):
        commit, _ = _listing(name)
        _begin_snapshot(name, commit)
        return commit


def small_files(folder: Path) -> list[Path]:
    """What a model reads of its folder beside its weights."""
    return [folder / name for name in ("config.json", _INDEX, *SMALL_FILES) if (folder / name).exists()]


def cached_files(source: str) -> list[Path]:
    """What the cache holds of a model whose download may never have ended, the weights last."""
    name = HubName.of(source)
    with _explained(name):
        if not (snapshot := name.snapshot()):
            return []
    if name.quantisation:
        own = [snapshot / part for part in gguf_names.parts_of(name.quantisation, _held(snapshot), whole=False)]
    else:
        own = [*small_files(snapshot), *(snapshot / weights for weights in _held_weights(snapshot))]
    return [*partial_files(name.cache), *filter(Path.exists, own)]


def _with_small_files(name: HubName) -> Path:
    from huggingface_hub import hf_hub_download

    with _explained(name):
        commit, published = _listing(name)
        if "config.json" not in published:
            raise UnmaskError(f"{name.repository} holds no config.json; {_gguf_choices(name, published)}.")
        snapshot = _begin_snapshot(name, commit)
        config = Path(hf_hub_download(name.repository, "config.json", revision=commit))
        family_of(Config(read_json(config), f"The config of {name.repository}"))
        for file_name in (_INDEX, *SMALL_FILES):
            if file_name in published:
                hf_hub_download(name.repository, file_name, revision=commit)
            else:
                _absence_mark(snapshot, file_name).parent.mkdir(parents=True, exist_ok=True)
                _absence_mark(snapshot, file_name).touch()
        return snapshot


def _listing(name: HubName) -> tuple[str, set[str]]:
    """The revision's commit and files. Unlike a download, this fails at once if the hub is out of reach."""
    from huggingface_hub import model_info

    if not _may_download.get():
        whole = ":".join(filter(None, (name.repository, name.quantisation)))
        raise UnmaskError(f"Files of {whole} are missing; fetch them with `unmask pull {whole}`.")
    info = model_info(name.repository, revision=name.revision, timeout=_LISTING_TIMEOUT_S)
    if not _COMMIT.fullmatch(commit := str(info.sha)):
        raise ValueError("the hub named no commit")
    return commit, {file.rfilename for file in info.siblings or ()}


def _begin_snapshot(name: HubName, commit: str) -> Path:
    """A reference that is there stays as it is: other programs find their own files by it."""
    snapshot = name.cache / "snapshots" / commit
    for folder in (snapshot, name.cache / "blobs"):
        folder.mkdir(parents=True, exist_ok=True)
    if not name.snapshot():
        reference = name.cache / "refs" / name.revision
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
    return snapshot


def _gguf_choices(name: HubName, published: Iterable[str]) -> str:
    choices = gguf_names.quantisations(published)
    if not choices:
        return "name a repository with config.json and safetensors, or with GGUF files"
    return f"name one of its GGUF files, as in {name.repository}:{choices[0]} (it has {', '.join(choices)})"


def _held(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf") if path.exists()]


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and n == Path(n).name for n in shards.values()):
        raise UnmaskError(f"{folder / _INDEX} does not map tensors to files beside it; download it again.")
    return sorted(set(shards.values()))


def _held_weights(folder: Path) -> list[str]:
    names = _weight_names(folder)
    return [_PICKLE] if (folder / _PICKLE).exists() and not (folder / names[0]).exists() else names


def _can_run(folder: Path) -> bool:
    needed = ["config.json", *_held_weights(folder)]
    if not all(_is_settled(folder, file_name) for file_name in SMALL_FILES):
        needed += ["tokenizer_config.json", "merges.txt" if (folder / "merges.txt").exists() else "tokenizer.json"]
    return all((folder / name).exists() for name in needed)


def _is_settled(snapshot: Path, file_name: str) -> bool:
    """Whether the file is there, or is known not to be published."""
    return (snapshot / file_name).exists() or _absence_mark(snapshot, file_name).exists()


def _absence_mark(snapshot: Path, file_name: str) -> Path:
    """Where the hub's own client notes that a revision has no such file."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file_name


@contextlib.contextmanager
def _explained(source: HubName) -> Iterator[None]:
    """Turns the hub client's many failures, which include its HTTP library's, into one sentence."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    name = source.repository
    if not re.fullmatch(r"\w[\w./+-]*", source.revision) or ".." in source.revision:
        raise UnmaskError(f"{source.revision!r} is not the name of a branch, a tag or a commit; check the revision.")
    try:
        validate_repo_id(name)
        yield
    except UnmaskError:
        raise
    except HFValidationError as error:
        raise UnmaskError(f"{name} is neither a folder nor a hub name like owner/model; check it.") from error
    except GatedRepoError as error:
        raise UnmaskError(f"{name} is gated; accept its terms on the hub and set HF_TOKEN.") from error
    except RevisionNotFoundError as error:
        raise UnmaskError(f"{name} has no revision {source.revision}; name a branch, a tag or a commit.") from error
    except Exception as error:
        causes = (error, error.__cause__)
        cannot_write = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)
        if any(getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403, 404) for cause in causes):
            message = f"{name} is not a folder and was not found on the hub; check the name, or set HF_TOKEN."
        elif isinstance(error, OSError) and error.errno in cannot_write:
            message = f"Cannot save {name} ({error.strerror}); free some space or set HF_HOME to another folder."
        else:
            message = f"Cannot reach the hub to download {name}; check the connection, or name a local folder."
        raise UnmaskError(message) from error
