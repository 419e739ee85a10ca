"""Reads rows of logits on the device. It is the plain twin of the native sampler, noise included."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.backends.interface import LogitsRequest, SampledToken, Sampling, Segment
from unmask.backends.torch.transfer import sent

Reads = Sequence[tuple[Segment, LogitsRequest]]

_COLDEST = 1e-6  # anything colder is greedy


def read_logits(logits: Tensor, reads: Reads, top: int) -> Tensor:
    """Per row: pick, log-probability, entropy, the named token's score, `top` tokens and their log-probabilities."""
    device = logits.device
    vocabulary = logits.shape[1]
    samplings = [segment.sampling for segment, _ in reads]
    adjust(logits, reads)
    noise = None
    if any(sampling.temperature >= _COLDEST for sampling in samplings):
        noise = gumbel(sent(keys_of(reads), device), vocabulary)
    settings = sent(settings_of(reads, vocabulary), device)
    least = least_kept(logits, settings) if any(map(cuts_tail, samplings)) else None
    return with_top(*draw(logits, settings, noise, least), top)


def adjust(logits: Tensor, reads: Reads) -> None:
    """Penalties, then biases, then masks. Each takes a few kernels, however many rows have it."""
    device = logits.device
    vocabulary = logits.shape[1]
    flat = logits.view(-1)
    penalised = []
    biased = []
    masks = {}
    for row, (segment, wanted) in enumerate(reads):
        first = row * vocabulary
        if len(wanted.repeated) and (penalty := segment.sampling.repetition_penalty) != 1:
            penalised.append((np.add(wanted.repeated, first), np.full(len(wanted.repeated), penalty)))
        if wanted.bias:
            biased.append((np.add(list(wanted.bias), first), np.array(list(wanted.bias.values()))))
        if wanted.allowed is not None:
            masks[row] = wanted.allowed

    if penalised:
        places, penalties = _gathered(penalised, device)
        seen = flat[places]
        flat[places] = torch.where(seen > 0, seen / penalties, seen * penalties)
    if biased:
        flat.index_add_(0, *_gathered(biased, device))
    if masks:
        rows = sent(np.array(list(masks)), device)
        logits[rows] = torch.where(sent(np.stack(list(masks.values())), device), logits[rows], -math.inf)


def settings_of(reads: Reads, vocabulary: int) -> NDArray[np.float32]:
    """Temperature, min-p, top-k, top-p, whether there is noise, `Sampling.shaped`, and the token to score."""
    rows = [(*_settings(segment.sampling, vocabulary), wanted.score or 0) for segment, wanted in reads]
    return np.array(rows, np.float32)


def keys_of(reads: Reads) -> NDArray[np.int64]:
    return np.array([wanted.key for _, wanted in reads], np.uint64).view(np.int64)


def cuts_tail(sampling: Sampling) -> bool:
    """Whether its logits must be sorted, which costs more than all the rest of sampling."""
    return (sampling.temperature >= _COLDEST or sampling.shaped) and (sampling.top_k > 0 or sampling.top_p < 1)


def draw(logits: Tensor, settings: Tensor, noise: Tensor | None, least: Tensor | None) -> tuple[Tensor, Tensor]:
    """The first four columns of `read_logits`, and the log-probabilities that they describe."""
    warm, shaped, named = settings[:, 4:].split(1, dim=1)
    scaled = tempered_by(logits, settings, least)
    picks = (scaled if noise is None else scaled + noise * warm).argmax(dim=1, keepdim=True)
    logprobs = torch.where(shaped > 0, scaled, logits).log_softmax(dim=1)
    entropy = torch.where(logprobs == -math.inf, 0, -logprobs * logprobs.exp()).sum(dim=1, keepdim=True)
    checked = torch.where(entropy.isfinite(), picks, -1).float()  # float32 holds token ids exactly
    return torch.cat([checked, logprobs.gather(1, picks), entropy, logprobs.gather(1, named.long())], dim=1), logprobs


def with_top(columns: Tensor, logprobs: Tensor, top: int) -> Tensor:
    if not top:
        return columns
    best = logprobs.topk(top, dim=1)
    return torch.cat([columns, best.indices.float(), best.values], dim=1)


def pick_from(row: list[float], segment: Segment, wanted: LogitsRequest) -> SampledToken:
    token, logprob, entropy, scored, *ranking = row
    tokens = ranking[: len(ranking) // 2]
    logprobs = ranking[len(ranking) // 2 :]
    top = list(zip(map(int, tokens[: segment.top]), logprobs, strict=False))
    return SampledToken(int(token), logprob, entropy, top, None if wanted.score is None else scored)


def tempered(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The logits that each row draws from: divided by its temperature unless it is greedy, then filtered."""
    settings = sent(np.array([_settings(own, logits.shape[1]) for own in samplings], np.float32), logits.device)
    return tempered_by(logits, settings, least_kept(logits, settings) if any(map(cuts_tail, samplings)) else None)


def gumbel(keys: Tensor, vocabulary: int) -> Tensor:
    """The noise of every token under each key."""
    return gumbel_at(keys[:, None] + strides(vocabulary, keys.device))


@functools.lru_cache(8)
def strides(vocabulary: int, device: torch.device) -> Tensor:
    """How far each token's state of SplitMix64 is from the key. A compiler would take this for index arithmetic."""
    return torch.arange(1, vocabulary + 1, device=device) * _signed(0x9E3779B97F4A7C15)


def gumbel_at(states: Tensor) -> Tensor:
    """The top half of SplitMix64's outputs, as Gumbel variables."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << 64 - bits) - 1)  # PyTorch's shift keeps the sign

    z = (states ^ shifted(states, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * _signed(0x94D049BB133111EB)
    bits = shifted(z ^ shifted(z, 31), 32)
    # The largest noise comes from uniforms next to 1, which float32 can only tell apart by their distance from it.
    uniform = (bits + 0.5) * 2**-32
    distance = (2**32 - 1 - bits + 0.5) * 2**-32
    return -torch.log(-torch.where(uniform < 0.5, uniform.log(), torch.log1p(-distance)))


def _gathered(edits: Sequence[tuple[NDArray[Any], NDArray[Any]]], device: torch.device) -> tuple[Tensor, Tensor]:
    places, amounts = zip(*edits, strict=True)
    return sent(np.concatenate(places), device), sent(np.concatenate(amounts, dtype=np.float32), device)


def _settings(sampling: Sampling, vocabulary: int) -> tuple[float, ...]:
    warm = sampling.temperature >= _COLDEST
    top_k = min(sampling.top_k, vocabulary) or vocabulary
    return sampling.temperature if warm else 1, sampling.min_p, top_k, sampling.top_p, warm, sampling.shaped


def tempered_by(logits: Tensor, settings: Tensor, least: Tensor | None) -> Tensor:
    temperature, min_p = settings[:, :2].split(1, dim=1)
    scaled = (logits - logits.amax(dim=1, keepdim=True)) / temperature
    dropped = scaled < min_p.log()
    return scaled.masked_fill(dropped if least is None else dropped | (logits < least), -math.inf)


def least_kept(logits: Tensor, settings: Tensor) -> Tensor:
    """The lowest logit of each row that top-k and top-p leave."""
    top_k, top_p = settings[:, 2:4].split(1, dim=1)
    ordered = logits.sort(dim=1, descending=True).values
    within_k = torch.arange(logits.shape[1], device=logits.device) < top_k
    mass = tempered_by(ordered, settings, None).masked_fill(~within_k, -math.inf).softmax(dim=1).cumsum(dim=1)
    last = (within_k & ((mass < top_p) | (top_p >= 1))).sum(dim=1, keepdim=True).minimum(top_k.long() - 1)
    return ordered.gather(1, last)


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits
