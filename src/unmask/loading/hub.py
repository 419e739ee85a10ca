"""Finds a model's files: in a folder, in the hub's cache, or by downloading them."""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from unmask.errors import UnmaskError
from unmask.families import SMALL_FILES, family_of
from unmask.families.config import Config
from unmask.loading.download import Needs, download
from unmask.storage import read_json

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def is_folder(source: str | Path) -> bool:
    return os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112  (unlike pathlib's, these never raise)


def model_folder(source: str | Path) -> Path:
    """The folder that holds all of a model but, so far, its weights. A model that is cached whole needs no network."""
    if is_folder(source):
        folder = Path(source).expanduser()
        if not (folder / "config.json").is_file():
            raise UnmaskError(f"{folder} holds no config.json; name a model's own folder.")
        return folder
    name = str(source)
    with _explained(name):
        from huggingface_hub import hf_hub_download, model_info

        if (config := _cached(name, "config.json")) and _is_complete(config.parent):
            return config.parent
        config = _download(name, "config.json")
        family_of(Config(read_json(config), f"The config of {name}"))
        revision = config.parent.name
        for file in model_info(name, revision=revision).siblings or ():
            if file.rfilename in (_INDEX, *SMALL_FILES):
                hf_hub_download(name, file.rfilename, revision=revision)
        return config.parent


def single_file(source: str | Path, *file_names: str) -> Path:
    """A file that is named directly, or the first of `file_names` that a folder or a hub repository holds."""
    if is_folder(source):
        paths = [Path(source).expanduser() / file_name for file_name in file_names]
        return next((path for path in paths if path.exists()), paths[0])
    if os.path.isfile(path := os.path.expanduser(source)):  # noqa: PTH111, PTH113
        return Path(path)
    name = str(source)
    with _explained(name):
        from huggingface_hub.errors import EntryNotFoundError

        if cached := next(filter(None, (_cached(name, file_name) for file_name in file_names)), None):
            return cached
        for file_name in file_names[:-1]:
            with contextlib.suppress(EntryNotFoundError):
                return _download(name, file_name)
        return _download(name, file_names[-1])


def weight_files(
    source: str | Path, folder: Path, beside: Sequence[str] = (), needs: Needs | None = None
) -> list[Path]:
    """The weights in a model's folder, downloaded if need be. `beside` are further files that its family reads."""
    names = _weight_names(folder)
    # The main weights come last: their presence then shows that every other file is there too.
    missing = [name for name in (*beside, *names) if not (folder / name).exists()]
    if missing and not is_folder(source):
        with _explained(str(source)):
            from huggingface_hub import model_info

            published = {file.rfilename for file in model_info(str(source), revision=folder.name).siblings or ()}
            if published.issuperset(missing):
                download(str(source), folder, missing, needs)
    if names == [_WEIGHTS] and not (folder / _WEIGHTS).exists():
        raise UnmaskError(f"{source} holds no {_WEIGHTS}; pickled weights are never opened, so convert them first.")
    return [folder / name for name in (*names, *beside)]


def _weight_names(folder: Path) -> list[str]:
    if (folder / _WEIGHTS).exists() or not (folder / _INDEX).exists():
        return [_WEIGHTS]
    shards = read_json(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and n == Path(n).name for n in shards.values()):
        raise UnmaskError(f"{folder / _INDEX} does not map tensors to files beside it; download it again.")
    return sorted(set(shards.values()))


def _is_complete(folder: Path) -> bool:
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()
    return has_tokenizer and all((folder / name).exists() for name in ["tokenizer_config.json", *_weight_names(folder)])


def _cached(name: str, file_name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, file_name)
    return Path(found) if isinstance(found, str) else None


def _download(name: str, file_name: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Unlike a download, this fails at once if the hub is out of reach, without half a minute of retries.
    get_hf_file_metadata(hf_hub_url(name, file_name))
    return Path(hf_hub_download(name, file_name))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """Turns the hub client's many failures, which include its HTTP library's, into one sentence."""
    from huggingface_hub.errors import GatedRepoError, HFValidationError
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
        yield
    except UnmaskError:
        raise
    except HFValidationError as error:
        raise UnmaskError(f"{name} is neither a folder nor a hub name like owner/model; check it.") from error
    except GatedRepoError as error:
        raise UnmaskError(f"{name} is gated; accept its terms on the hub and set HF_TOKEN.") from error
    except Exception as error:
        causes = (error, error.__cause__)
        if any(getattr(getattr(cause, "response", None), "status_code", 0) in (401, 403, 404) for cause in causes):
            message = f"{name} is not a folder and was not found on the hub; check the name, or set HF_TOKEN."
        elif isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
            message = f"Cannot save {name} ({error.strerror}); free some space or set HF_HOME to another folder."
        else:
            message = f"Cannot reach the hub to download {name}; check the connection, or name a local folder."
        raise UnmaskError(message) from error
