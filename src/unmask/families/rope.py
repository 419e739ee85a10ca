"""Rotary frequencies, with the scalings that stretch a model's context."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from unmask.families.architecture import QueryScaling, Rope
from unmask.families.config import Config
from unmask.storage import Floats


def base_frequencies(theta: float, dimensions: int) -> Floats:
    # In float32, as models are trained: at far positions the last bit of a frequency shows.
    exponents = np.arange(0, dimensions, 2, dtype=np.float32) / np.float32(dimensions)
    return np.reciprocal(np.power(theta, exponents.astype(np.float64)).astype(np.float32))


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(config: Config, head_dim: int, share: float = 1) -> tuple[Rope, int]:
    """The rotary embedding of the leading `share` of a head, and the longest context that it is meant for."""
    rope = rope_section(config)
    turned = int(head_dim * share)
    for section in (config, rope):
        section.expect("partial_rotary_factor", share)
    if turned % 2 or not 0 < turned <= head_dim:
        raise config.wrong("partial_rotary_factor", "a share of head_dim that is an even number")
    config.expect("rope_interleaved", False)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    context = config.size("max_position_embeddings", 2048)
    frequencies = base_frequencies(theta, turned)
    scale = 1.0
    if rope.get("frequency_factors"):  # how GGUF stores Llama 3's scaling
        kind = Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=turned // 2, max_length=turned // 2)]
        factors = rope.checked("frequency_factors", None, kind, "a positive number for each frequency")
        frequencies /= np.array(factors, np.float32)

    kind_key = "rope_type" if rope.get("rope_type") else "type"
    match rope.get(kind_key, "default"):
        case "default" | "dynamic":  # dynamic scaling begins only past the context that is served
            pass
        case "linear":
            frequencies = frequencies / np.float32(rope.number("factor"))
        case "llama3":
            turns = rope.size("original_max_position_embeddings") * frequencies / (2 * math.pi)
            low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies = _stretch(frequencies, rope.number("factor"), (high - turns) / max(high - low, 1e-9))
        case "yarn":
            original = rope.size("original_max_position_embeddings", context)
            factor = rope.number("factor", context / original)
            frequencies = _stretch(frequencies, factor, _yarn_ramp(rope, theta, turned, original))
            scale = _yarn_scale(rope, factor)
            context = max(context, int(original * factor))
        case _:
            raise rope.unsupported(kind_key)
    return Rope(tuple(frequencies.tolist()), scale), context


def query_scaling(config: Config) -> QueryScaling | None:
    rope = rope_section(config)
    if not rope.get("llama_4_scaling_beta"):
        return None
    return QueryScaling(rope.number("llama_4_scaling_beta"), rope.size("original_max_position_embeddings"))


def _stretch(frequencies: Floats, factor: float, ramp: ArrayLike) -> Floats:
    """Slows each frequency by `factor` where `ramp` is 1 or more, and keeps it where it is 0 or less."""
    share = np.clip(ramp, 0, 1)
    return (frequencies * (1 - share) + frequencies / factor * share).astype(np.float32)


def _yarn_ramp(rope: Config, theta: float, head_dim: int, original: int) -> Floats:
    def pair_that_turns(times: float) -> float:
        return head_dim * math.log(original / (times * 2 * math.pi)) / (2 * math.log(max(theta, 1.001)))

    low, high = pair_that_turns(rope.number("beta_fast", 32)), pair_that_turns(rope.number("beta_slow", 1))
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return (np.arange(head_dim // 2, dtype=np.float32) - np.float32(low)) / np.float32(high - low or 0.001)


def _yarn_scale(rope: Config, factor: float) -> float:
    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor"):
        return rope.number("attention_factor")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return magnitude(1)
