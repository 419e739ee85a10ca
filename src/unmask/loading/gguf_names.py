"""Which of a repository's files `REPO:QUANT` means."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

_NAME = re.compile(r"(?P<stem>.+?)(-\d{5}-of-(?P<count>\d{5}))?\.gguf", re.IGNORECASE)
_QUANTISATION = re.compile(r"(?<=[-._/])(UD-)?([IT]?Q\d\w*|B?F\d\d|MXFP4\w*)$", re.IGNORECASE)
_NO_MODEL = re.compile(r"mmproj|(^|[-._])imatrix\.gguf$|^mtp-", re.IGNORECASE)  # a vision tower, statistics or a head


def parts_of(quantisation: str, file_names: Iterable[str], whole: bool = True) -> list[str]:
    """The parts in order, or none. Of Q4_K_M and UD-Q4_K_M, the shorter name is meant. A file's own name will do."""
    named = _NAME.fullmatch(quantisation)
    ending = re.compile(rf"(^|[-._/]){re.escape(named['stem'] if named else quantisation)}$", re.IGNORECASE)
    models = _models(file_names)
    if not (stem := min(filter(ending.search, models), key=len, default=None)):
        return []
    parts = models[stem]
    is_whole = all(int(part["count"] or 1) == len(parts) for part in parts)
    return [part.string for part in parts] if is_whole or not whole else []


def quantisations(file_names: Iterable[str]) -> list[str]:
    """What may follow the colon."""
    endings = {stem: _QUANTISATION.search(stem) for stem in _models(file_names)}
    return sorted({found[0] if found else PurePosixPath(stem).name for stem, found in endings.items()})


def _models(file_names: Iterable[str]) -> dict[str, list[re.Match[str]]]:
    models: dict[str, list[re.Match[str]]] = {}
    for name in sorted(file_names):
        path = PurePosixPath(name)
        is_inside = not path.is_absolute() and ".." not in path.parts
        if is_inside and (found := _NAME.fullmatch(name)) and not _NO_MODEL.search(path.name):
            models.setdefault(found["stem"], []).append(found)
    return models
