"""Mercury's tagged messages, for a next edit and for an update to apply."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from unmask.errors import RequestError
from unmask.request import Fields, Message, Text

CURSOR = "<|cursor|>"

_PARTS = ("original_code", "update_snippet")
_MAX_TAGS = 1000


class Edit(Fields):
    region: Text  # may hold the cursor
    before: Text = ""
    after: Text = ""
    instruction: Text = ""
    history: Text = ""  # unified diffs, oldest first
    viewed: Text = ""  # code from other places
    path: Text = ""


class Update(Fields):
    original: Text
    update: Text


@dataclass(frozen=True)
class _Section:
    start: int  # of the opening tag
    stop: int  # past the closing tag and its newline
    text: str


def edit_of(messages: Sequence[Message], instruction: str) -> Edit:
    text = _last_message(messages)
    history, viewed, file = (
        _section(text, name) for name in ("edit_diff_history", "recently_viewed_code_snippets", "current_file_content")
    )
    # Code may itself mention the tags, so the region is sought first where it belongs, and never in the others.
    elsewhere = text
    for other in filter(None, (history, viewed, file)):
        elsewhere = elsewhere[: other.start] + " " * (other.stop - other.start) + elsewhere[other.stop :]
    path, code = _headed(file.text if file else "", "current_file_path:")
    if region := _section(code, "code_to_edit"):
        before = code[: region.start]
        after = code[region.stop :]
    elif region := _section(elsewhere, "code_to_edit") or _section(text, "code_to_edit"):
        before, found, after = code.partition(region.text.replace(CURSOR, "", 1) or CURSOR)
        after = after.removeprefix("\r").removeprefix("\n") if found else ""
    else:
        raise _lacks("code_to_edit")
    snippets = re.sub(
        r"<\|/?recently_viewed_code_snippet\|>\r?\n?|code_snippet_file_path: ", "", viewed.text if viewed else ""
    )
    return Edit(
        region=region.text,
        before=before,
        after=after,
        instruction=instruction,
        history=history.text if history else "",
        viewed=snippets.strip(),
        path=path,
    )


def update_of(messages: Sequence[Message]) -> Update:
    """One section ends where the other begins, so either may hold the tags."""
    text = _last_message(messages)
    for name in _PARTS:
        if f"<|{name}|>" not in text or f"<|/{name}|>" not in text:
            raise _lacks(name)
    first, second = sorted(_PARTS, key=lambda name: text.index(f"<|{name}|>"))
    seam = _seam(text, first, second)
    sections = {first: _section(text[:seam], first), second: _section(text[seam:], second)}
    original, update = (sections[name] for name in _PARTS)
    if not original or not update:
        raise _lacks("update_snippet" if original else "original_code")
    return Update(original=original.text, update=update.text)


def _seam(text: str, first: str, second: str) -> int:
    """Past the first section's closing tag. Tags within the code are told from ours by coming in pairs."""
    tags = list(itertools.islice(re.finditer(rf"<\|(/?)({first}|{second})\|>", text), _MAX_TAGS + 1))
    if len(tags) > _MAX_TAGS:
        raise RequestError(
            f"The message holds the route's tags more than {_MAX_TAGS} times; send a part of it.", "messages"
        )
    if text.startswith(("\n", "\r"), tags[0].end()):  # then our closing tags have lines of their own too
        own_lines = [tag for tag in tags if tag is tags[0] or text.endswith("\n", 0, tag.start())]
        tags = own_lines if len(own_lines) >= 4 else tags
    kinds = [tag[1] + tag[2] for tag in tags]
    seams = [at for at in range(1, len(tags)) if kinds[at - 1 : at + 1] == [f"/{first}", second]]
    if len(seams) > 1:
        seams = [at for at in seams if _are_paired(kinds[:at]) and _are_paired(kinds[at:])]
    if len(seams) != 1:
        message = f"It is unclear which <|/{first}|> ends that section, since the code holds the route's tags unpaired."
        raise RequestError(f"{message} Leave those lines out.", "messages")
    return tags[seams[0] - 1].end()


def _are_paired(kinds: Sequence[str]) -> bool:
    return all(kinds.count(name) == kinds.count(f"/{name}") for name in _PARTS)


def _last_message(messages: Sequence[Message]) -> str:
    """Without what Continue and Kilo append to pick the route."""
    asked = next((message.content for message in reversed(messages) if message.role == "user"), "")
    return asked.removesuffix("<|!@#IS_NEXT_EDIT!@#|>").removesuffix("<|!@#IS_APPLY!@#|>")


def _section(text: str, name: str) -> _Section | None:
    """From the first opening tag to the last closing one. A tag on a line of its own counts before any other."""
    opening, closing = (re.escape(tag) for tag in (f"<|{name}|>", f"<|/{name}|>"))
    start = re.search(rf"(?m)^{opening}(\r?\n)", text) or re.search(rf"{opening}(\r?\n|)", text)
    if not start:
        return None
    ends = list(re.compile(rf"(?m)^{closing}\r?$\n?").finditer(text, start.end()))
    if not (ends := ends or list(re.compile(rf"{closing}(?:\r?\n)?").finditer(text, start.end()))):
        return None
    # The newlines inside the tags are framing. A file's own last \r is not, unless the message has such endings.
    inside = text[start.end() : ends[-1].start()]
    framing = "\r\n" if start[1] == "\r\n" and inside.endswith("\r\n") else "\n"
    return _Section(start.start(), ends[-1].end(), inside.removesuffix(framing))


def _headed(text: str, label: str) -> tuple[str, str]:
    first, _, rest = text.partition("\n")
    return (first.removeprefix(label).strip(), rest) if first.startswith(label) else ("", text)


def _lacks(name: str) -> RequestError:
    return RequestError(f"The user's message has no <|{name}|> ... <|/{name}|> section; add one.", "messages")
