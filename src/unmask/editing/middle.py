"""Fill in the middle: in a real gap, with the model's own markers, or by a prompt."""

import re
from collections.abc import Sequence
from typing import TypeGuard

from unmask.constraints.formats import format_of
from unmask.constraints.grammar import Grammar
from unmask.constraints.lark import literal
from unmask.editing import defaults
from unmask.editing.context import DROPPED, nearest, newline_of, opening, question, unix
from unmask.editing.markers import END_OF_TEXT, FAMILIES, FILE_SEPARATORS, Markers, files_before, marked_sides, sides_of
from unmask.editing.rejoin import Rejoin
from unmask.errors import RequestError
from unmask.frontend import blanks
from unmask.frontend.generation_request import GenerationRequest, OutputRules
from unmask.frontend.interface import Prepared
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.loading.tokenizer import Tokenizer
from unmask.request import Settings

_TOKENS_BESIDE_A_FILE = 8


def asks_for_gap(prompt: str | Sequence[int], suffix: str | None) -> TypeGuard[str]:
    """Whether a completion's suffix, or the markers in its prompt, ask for a gap to be filled."""
    if isinstance(prompt, str):
        return suffix is not None or bool(marked_sides(prompt))
    if suffix:
        raise RequestError("suffix goes with a text, not with token ids; send the prompt as text.", "suffix")
    return False


def fim(runtime: Runtime, prompt: str, suffix: str, settings: Settings) -> Prepared:
    """Writes what belongs between the two, and nothing of either."""
    if settings.echo:
        raise RequestError("echo cannot be used to fill a gap; leave it out.", "echo")
    prefix, suffix = sides_of(prompt, suffix)
    settings = defaults.with_defaults(settings, defaults.FIM)
    newline = newline_of(prefix + suffix)
    whole = unix(prefix.removeprefix("\ufeff")), unix(suffix)
    room = _room(runtime, settings)
    prefix, suffix = nearest(runtime, *whole, room)
    files, has_all = _files_that_fit(runtime.tokenizer, files_before(prompt)[0], room, prefix + suffix)
    warnings = [DROPPED] * ((prefix, suffix) != whole or not has_all)
    if blanks.can_fill(runtime):
        before = _as_text(files) + prefix
        return blanks.gap(runtime, before.replace("\n", newline), suffix.replace("\n", newline), settings, warnings)
    return _left_to_right(runtime, files, prefix, suffix, settings, newline, warnings)


def _files_that_fit(tokenizer: Tokenizer, files: Sequence[str], room: int, own: str) -> tuple[list[str], bool]:
    """The last ones, whole, beside the gap's `own` text; and whether that is all of them."""
    if not any(file.partition("\n")[2].strip() for file in files):
        return [], True
    room -= len(tokenizer.encode_text(own))
    kept: list[str] = []
    for file in map(unix, reversed(files)):
        room -= len(tokenizer.encode(file, add_special_tokens=False, limit=room)) + _TOKENS_BESIDE_A_FILE
        if room < 0:
            break
        kept.append(file)
    return kept[::-1], len(kept) == len(files)


def _as_text(files: Sequence[str]) -> str:
    """For a model with no token between files."""
    return "\n".join(f"# {file.rstrip()}\n" for file in files if file.strip())


def _left_to_right(
    runtime: Runtime,
    files: Sequence[str],
    prefix: str,
    suffix: str,
    settings: Settings,
    newline: str,
    warnings: Sequence[str],
) -> Prepared:
    tokenizer = runtime.tokenizer
    free = format_of(settings) is None and not settings.ignore_eos
    markers = next((own for own in FAMILIES if None not in _ids(tokenizer, own.spellings)), None)
    if markers:
        prompt = _marked(runtime, markers, files, prefix, suffix)
    else:
        prompt = _unmarked(runtime, _as_text(files) + prefix, suffix)
    rules = None
    stump = ""
    if free and not markers and (count := _open_end(tokenizer, prompt, prefix)):
        prompt, stump = prompt[:-count], _text_of_last(tokenizer, prompt, count)
        rules = OutputRules(Grammar(runtime.vocabulary, f"start: TEXT\nTEXT: {literal(stump)} /(?s:.*)/", "prompt"))
    stops = [unix(stop) for stop in settings.stop if stop]
    ends = [END_OF_TEXT, *(markers.ends if markers else ())]
    request = GenerationRequest(
        runtime.encode_prompt(prompt),
        settings.model_copy(update={"stop": []}) if free else settings,
        rules=rules,
        text_filter=Rejoin(prefix, suffix, stops, newline, len(stump), not markers) if free else None,
        end_tokens=[token for token in _ids(tokenizer, ends) if token is not None],
        warnings=warnings,
    )
    return PreparedGeneration(runtime, request)


def _room(runtime: Runtime, settings: Settings) -> int:
    """For the prefix and the suffix together."""
    if blanks.can_fill(runtime):
        return runtime.context - blanks.GAP_ROOM - 1
    answer = min(settings.max_tokens or runtime.context, runtime.context // 4)
    return runtime.context - answer - len(_unmarked(runtime, "", "."))


def _ids(tokenizer: Tokenizer, markers: Sequence[str]) -> list[int | None]:
    """Code Llama's markers hold the space before them."""
    return [tokenizer.added.get(marker, tokenizer.added.get(f"▁{marker.strip()}")) for marker in markers]


def _marked(runtime: Runtime, markers: Markers, files: Sequence[str], prefix: str, suffix: str) -> list[int]:
    prompt = opening(runtime)
    separator = next((token for token in _ids(runtime.tokenizer, FILE_SEPARATORS) if token is not None), None)
    if separator is None:
        prefix = _as_text(files) + prefix
    else:
        prompt += [token for file in files for token in (separator, *runtime.tokenizer.encode_text(file))]
    texts = (prefix, suffix, "") if markers.middle else (suffix, prefix)
    for marker, text in zip(_ids(runtime.tokenizer, markers.spellings), texts, strict=True):
        assert marker is not None
        prompt += [marker, *runtime.tokenizer.encode_text(text)]
    return prompt


def _unmarked(runtime: Runtime, prefix: str, suffix: str) -> list[int]:
    """The suffix comes first, so that the model runs on from the prefix, and a keystroke changes only the end."""
    if not suffix.strip():
        return opening(runtime) + runtime.tokenizer.encode_text(prefix or "\n")
    ending = suffix.strip("\n")
    return question(runtime, [f"Write code that ends with these lines:\n```\n{ending}\n```"], f"```\n{prefix}")


def _open_end(tokenizer: Tokenizer, prompt: Sequence[int], prefix: str) -> int:
    """How many of the last tokens the model must write again.

    A cursor often stands inside what would be one token, after `ret` or after an indent, and a model that is shown
    such a stump does not recognise it.
    """
    for count in (2, 1):
        text = _text_of_last(tokenizer, prompt, count)
        if count < len(prompt) and text and prefix.endswith(text) and (count == 1 or re.fullmatch(r" ?\w+|\s+", text)):
            return count
    return 0


def _text_of_last(tokenizer: Tokenizer, prompt: Sequence[int], count: int) -> str:
    tail = prompt[-count - 4 :]
    return tokenizer.decode(tail)[len(tokenizer.decode(tail[:-count])) :]
