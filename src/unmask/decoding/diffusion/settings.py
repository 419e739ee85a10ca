"""Which parts a request is decoded with: its family's published sampler, amended by what it asks for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from unmask.decoding.diffusion.chance import Predictor
from unmask.errors import RequestError
from unmask.families.architecture import Architecture, Diffusion

Cache = Literal["none", "prefix", "dual", "exact"]
Score = Literal["confidence", "margin", "entropy", "random", "leftmost"]
Schedule = Literal["even", "rounded", "floored"]
Grid = Literal["prompt_end", "prompt_start"]


@dataclass(frozen=True)
class Parts:
    """Zero for a length leaves it to the model and the other settings."""

    # The canvas
    block_length: int = 0
    sub_block_length: int = 0  # a block is filled in pieces of this length, from left to right
    canvas_length: int = 0
    grid: Grid = "prompt_end"  # where blocks are counted from
    # The score
    score: Score = "confidence"
    # The commit rule: a threshold, an entropy bound, chance, or else a count for each step
    threshold: float | None = None
    entropy_bound: float | None = None
    predictor: Predictor | None = None  # gives each mask its chance
    steps_per_block: int = 0
    schedule: Schedule = "even"
    # Revision
    editing_threshold: float = 1.0
    editing_steps: int = 16  # passes that a block gets once it has no masks
    # The cache
    cache: Cache = "none"

    # The habits of a reference sampler, which no request can change
    shaped: bool = False  # above temperature 0, confidence is that of the tempered and filtered distribution
    top_p: float = 1.0  # unless the request has its own
    temperature: float | None = None  # likewise
    one_block: bool = False  # a canvas of fixed length is a single block
    sub_blocks: int = 1
    greedy_opening: bool = False  # a block's first token is the likeliest, at any temperature
    lone_opening: bool = False  # a pass that refreshes the cache commits only the block's first place
    folded: bool = False  # a block's first token needs no pass of its own: it is denoised along with the others
    padded: bool = True  # the model was trained to fill the places after an end token


_LLADA2 = Parts(grid="prompt_start", threshold=0.95, cache="exact", shaped=True)
PRESETS = {
    "llada": Parts(),
    "dream": Parts(score="entropy", schedule="floored", shaped=True, top_p=0.95, one_block=True, lone_opening=True),
    "mdlm": Parts(schedule="rounded"),
    "masked-lm": Parts(),
    "mdlm-owt": Parts(predictor="ancestral", temperature=1.0),
    "sedd": Parts(predictor="euler", temperature=1.0),
    "bd3lm": Parts(schedule="rounded", cache="exact"),
    "llada2.0": _LLADA2,
    "llada2.1": replace(_LLADA2, editing_threshold=0.9),
    "sdar": replace(_LLADA2, threshold=0.85),
    "fast-dllm-v2": replace(_LLADA2, threshold=0.9, top_p=0.95, sub_blocks=4, greedy_opening=True),
    "nemotron": Parts(threshold=0.9, cache="exact"),
    # After little training, a token that is merely the likeliest is often wrong unless all before it is known.
    # And only the parent's first choices were distilled, so the tail is cut off.
    "converted": Parts(
        score="leftmost",
        threshold=0.8,
        editing_threshold=0.9,
        editing_steps=0,
        cache="exact",
        folded=True,
        padded=False,
        top_p=0.8,
    ),
}

_USUAL_BLOCK = 32
_LONG_BLOCK = 64
_THRESHOLD_AT_EFFORT = {"instant": 0.8, "low": 0.9, "medium": 0.95, "high": 1.0}

_RULES = ("threshold", "steps_per_block", "entropy_bound")
_CHOICES = {"cache": Cache, "score": Score, "schedule": Schedule, "grid": Grid, "predictor": Predictor}
_RANGES: dict[str, tuple[type, int, int]] = {
    "block_length": (int, 1, 4096),
    "sub_block_length": (int, 1, 4096),
    "canvas_length": (int, 1, 1 << 20),
    "threshold": (float, 0, 1),
    "entropy_bound": (float, 0, 1000),
    "steps_per_block": (int, 1, 4096),
    "editing_threshold": (float, 0, 1),
    "editing_steps": (int, 0, 256),
}


def parts_for(architecture: Architecture, asked: Mapping[str, Any] | None, effort: str | None = None) -> Parts:
    """With every length but the canvas's decided. A commit rule that is asked for outranks the effort."""
    model = architecture.diffusion
    assert model is not None
    preset = PRESETS[model.preset]
    names = {"block_length", "cache", "score", "schedule", *_RULES}
    names |= {"canvas_length"} if model.attention == "full" else {"sub_block_length"}
    names |= {"grid"} if model.attention == "blocks" else set()
    names |= {"editing_threshold", "editing_steps"} if preset.editing_threshold < 1 else set()
    names |= {"predictor"} if preset.predictor == "euler" else set()
    given = checked(asked, names, model.preset)
    check_block_length(model, given)

    rules = [name for name in _RULES if name in given]
    if len(rules) > 1:
        raise refusal(rules[1], f"is another commit rule than {rules[0]}; give only one of them")
    if effort and not rules and "predictor" not in given:
        given["threshold"] = _THRESHOLD_AT_EFFORT[effort]
    if ranking := sorted(given.keys() & {"threshold", "entropy_bound", "score", "schedule"}):
        if "predictor" in given:
            raise refusal(ranking[0], "belongs to another commit rule than predictor; give only one of them")
        preset = replace(preset, predictor=None)
    if "threshold" in given and preset.threshold is None:
        preset = replace(preset, score="confidence")
    elif rules:
        preset = replace(preset, threshold=None)
    parts = replace(preset, **given)

    block = parts.block_length or model.block or (parts.one_block and parts.canvas_length) or _USUAL_BLOCK
    sub_block = parts.sub_block_length or -(-block // parts.sub_blocks)
    if sub_block > block:
        raise refusal("sub_block_length", f"is longer than the block; use at most {block}")
    caches = ["none"] if model.attention == "full" else ["none", "exact"]
    if (model.attention == "full" and not architecture.transformers_class) or sub_block < block:
        caches += ["prefix", "dual"]
    if parts.cache not in caches:
        raise refusal("cache", f"cannot be {parts.cache} for a {model.preset} model; use {' or '.join(caches)}")
    return replace(parts, block_length=block, sub_block_length=sub_block)


def check_block_length(model: Diffusion, given: Mapping[str, Any]) -> None:
    """A block costs the square of its length, however few of its tokens are wanted."""
    limit = max(_LONG_BLOCK, 4 * (model.block or 0))
    if model.attention != "full" and given.get("block_length", 0) > limit:
        raise refusal("block_length", f"is too long for a {model.preset} model; use at most {limit}")


def checked(asked: Mapping[str, Any] | None, names: Collection[str], family: str) -> dict[str, Any]:
    """The settings that are not null. Each must be valid, and among the `names` that the family can honour."""
    given = {name: value for name, value in (asked or {}).items() if value is not None}
    for name, value in given.items():
        if name not in names:
            problem = f"is not for a {family} model" if name in _CHOICES | _RANGES else "is no setting"
            raise refusal(f"{name:.50}", f"{problem}; use only {', '.join(sorted(names))}")
        if name in _CHOICES:
            choices = get_args(_CHOICES[name])
            if value not in choices:
                raise refusal(name, f"is invalid; use one of {', '.join(choices)}")
            continue
        kind, low, high = _RANGES[name]
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not is_number or not low <= value <= high or kind(value) != value:
            raise refusal(name, f"is invalid; use a {'whole ' * (kind is int)}number from {low} to {high}")
        given[name] = kind(value)
    return given


def refusal(name: str, reason: str) -> RequestError:
    return RequestError(f"diffusion.{name} {reason}.", "diffusion")
