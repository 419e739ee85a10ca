"""Rewrites a region of a file: as instructed, or as its author seems about to."""

from pathlib import PurePath

from unmask.editing import defaults
from unmask.editing.changes import described, renaming
from unmask.editing.context import DROPPED, nearest, question, unix
from unmask.editing.rewritten import Region, Rewritten
from unmask.editing.tags import CURSOR, Edit
from unmask.errors import RequestError
from unmask.frontend.generation_request import GenerationRequest
from unmask.frontend.interface import Prepared
from unmask.frontend.prepare import PreparedGeneration
from unmask.frontend.runtime import Runtime
from unmask.request import Settings

FENCED = ("```\n", "\n```")  # editors remove exactly these bytes

_FRAME = 256  # tokens of labels and fences, even if each is one byte


def edit(runtime: Runtime, asked: Edit, settings: Settings, wrapping: tuple[str, str] = ("", "")) -> Prepared:
    """Gives the whole region, changed or not."""
    settings, warnings = defaults.without_spoilers(defaults.with_defaults(settings, defaults.EDIT))
    region = Region(asked.region.replace(CURSOR, "", 1), asked.before + asked.after)
    if runtime.choose(settings.decoding) == "verified" and not settings.prediction:
        settings = settings.model_copy(update={"prediction": f"{region.shown}\n{region.fence}"})

    bare = _prompt(runtime, Edit(region=asked.region, instruction=asked.instruction, path=asked.path), region)
    needed = len(runtime.tokenizer.encode_text(region.text))
    if len(bare) + needed >= runtime.context:
        message = f"The region has {needed} tokens, and must fit twice in a context of {runtime.context}; shorten it."
        raise RequestError(message, "messages", "context_length_exceeded")
    room = runtime.context - len(bare) - needed * 5 // 2 - _FRAME
    near, dropped = _near(runtime, asked, room)
    request = GenerationRequest(
        _prompt(runtime, near, region),
        settings,
        text_filter=Rewritten(region, near, wrapping),
        warnings=warnings + [DROPPED] * dropped,
    )
    return PreparedGeneration(runtime, request)


def _near(runtime: Runtime, asked: Edit, room: int) -> tuple[Edit, bool]:
    """The latest changes matter most, then the code around the region, and other places last."""

    def size(*texts: str) -> int:
        return sum(len(runtime.tokenizer.encode_text(text)) for text in texts)

    whole = [unix(text) for text in (asked.history, asked.before, asked.after, asked.viewed)]
    history, _ = nearest(runtime, whole[0], "", room // 2)
    before, after = nearest(runtime, whole[1], whole[2], room - size(history))
    viewed, _ = nearest(runtime, whole[3], "", room - size(history, before, after))
    near = asked.model_copy(update={"history": history, "before": before, "after": after, "viewed": viewed})
    return near, [history, before, after, viewed] != whole


def _prompt(runtime: Runtime, asked: Edit, region: Region) -> list[int]:
    """The surroundings get a turn of their own: beside the region, a small model would write them out too."""
    opening = region.fence + PurePath(asked.path).suffix[1:12]
    shown = []
    if asked.viewed:
        shown.append(f"I have been reading this:\n{region.fence}\n{asked.viewed}\n{region.fence}")
    if (asked.before + asked.after).strip():
        file = f"{asked.before}{unix(region.text)}\n{asked.after}".strip("\n")
        shown.append(f"This is the file that I am working on:\n{opening}\n{file}\n{region.fence}")
    turns = ["\n".join(shown), "I see. Which part of it should I change?"] if shown else []

    code = f"{opening}\n{region.shown}\n{region.fence}"
    instruction = asked.instruction.strip()
    if not instruction and (renamed := renaming(asked.history, region.shown)):
        instruction = f"rename {renamed.old} to {renamed.new}"
    if instruction:
        task = f"{code}\nRewrite only this code: {instruction}"
    else:
        task = f"{described(asked.history)} Update only this code to match, and finish any unfinished line:\n{code}"
    return question(runtime, [*turns, task.lstrip()], f"{opening}\n")
