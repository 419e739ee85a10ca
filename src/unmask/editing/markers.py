"""Each model family's way of marking a gap in a prompt."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Markers:
    prefix: str
    suffix: str
    middle: str | None  # without it, the suffix comes first and the prefix runs on into the middle
    ends: tuple[str, ...] = ()

    @property
    def spellings(self) -> list[str]:
        return [self.prefix, self.suffix, self.middle] if self.middle else [self.suffix, self.prefix]


FAMILIES = (
    Markers(
        "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ("<|fim_pad|>", "<|file_sep|>", "<|file_separator|>")
    ),
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<fim_pad>", "<file_sep>")),
    Markers("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<｜end▁of▁sentence｜>",)),  # noqa: RUF001
    Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    Markers("<PRE> ", " <SUF>", " <MID>", (" <EOT>",)),
    Markers("[PREFIX]", "[SUFFIX]", None),
)
END_OF_TEXT = "<|endoftext|>"

FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>")  # Qwen's and StarCoder's

_REPOSITORY = re.compile(r"<\|?(?:repo_name|file_sep)\|?>")
_PREFIX = re.compile(r"<\|?fim_prefix\|?>")


def files_before(prompt: str) -> tuple[list[str], str]:
    """The files that an editor puts before the gap's, each as its path, a newline and its text, and then the rest.

    The last is the gap's own, so it has only a path.
    """
    if not _REPOSITORY.match(prompt) or not (prefix := _PREFIX.search(prompt)):
        return [], prompt
    _, *files = re.split("|".join(map(re.escape, FILE_SEPARATORS)), prompt[: prefix.start()])
    return files, prompt[prefix.start() :]


def sides_of(prompt: str, suffix: str) -> tuple[str, str]:
    """The prefix and the suffix, without any client's markers."""
    if not suffix and (marked := marked_sides(prompt)):
        return marked
    # Continue opens the prefix with its marker, and sends the end of text in place of a blank suffix.
    return files_before(prompt)[1].removeprefix("<|fim_prefix|>"), "" if suffix == END_OF_TEXT else suffix


def marked_sides(prompt: str) -> tuple[str, str] | None:
    """Only if the whole prompt has a family's form: one that merely mentions a marker is an ordinary prompt."""
    _, prompt = files_before(prompt)
    for markers in FAMILIES:
        first, second = markers.spellings[:2]
        if prompt.startswith(first) and prompt.endswith(markers.middle or ""):
            one, found, other = prompt[len(first) :].removesuffix(markers.middle or "").partition(second)
            if found:
                return (one, other) if markers.middle else (other, one)
    return None
