"""Reads rows of logits on the device. It is the plain twin of the native sampler, noise included."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.backends.interface import LogitsRequest, SampledToken, Sampling, Segment

_COLDEST = 1e-6  # anything colder is greedy


def gumbel(keys: Tensor, vocabulary: int) -> Tensor:
    """The noise of every token under each key: the top half of SplitMix64's outputs, as a Gumbel variable."""

    def shifted(z: Tensor, bits: int) -> Tensor:
        return (z >> bits) & ((1 << 64 - bits) - 1)  # PyTorch's shift keeps the sign

    z = keys[:, None] + torch.arange(1, vocabulary + 1, device=keys.device) * _signed(0x9E3779B97F4A7C15)
    z = (z ^ shifted(z, 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * _signed(0x94D049BB133111EB)
    bits = shifted(z ^ shifted(z, 31), 32)
    # The largest noise comes from uniforms next to 1, which float32 can only tell apart by their distance from it.
    uniform = (bits + 0.5) * 2**-32
    distance = (2**32 - 1 - bits + 0.5) * 2**-32
    return -torch.log(-torch.where(uniform < 0.5, uniform.log(), torch.log1p(-distance)))


def read_logits(logits: Tensor, logits_requests: Sequence[tuple[Segment, LogitsRequest]], top: int) -> Tensor:
    """Per row: pick, log-probability, entropy, the named token's score, `top` tokens and their log-probabilities."""
    device = logits.device
    for row, (segment, wanted) in zip(logits, logits_requests, strict=True):
        if len(wanted.repeated) and (penalty := segment.sampling.repetition_penalty) != 1:
            seen = row[repeated := list(wanted.repeated)]
            row[repeated] = torch.where(seen > 0, seen / penalty, seen * penalty)
        if wanted.bias:
            row[list(wanted.bias)] += torch.tensor(list(wanted.bias.values()), device=device)
        if wanted.allowed is not None:
            row.masked_fill_(~torch.from_numpy(wanted.allowed).to(device), -math.inf)

    samples, described = _draw(logits, logits_requests)
    samples = samples[:, None]
    logprobs = described.log_softmax(dim=1)
    entropy = torch.special.entr(logprobs.exp()).sum(dim=1, keepdim=True)
    named = torch.tensor([[wanted.score or 0] for _, wanted in logits_requests], device=device)
    best = logprobs.topk(top, dim=1)
    checked = torch.where(entropy.isfinite(), samples, -1)
    columns = (checked, logprobs.gather(1, samples), entropy, logprobs.gather(1, named), best.indices, best.values)
    return torch.cat([column.float() for column in columns], dim=1)  # float32 holds token ids exactly


def pick_from(row: list[float], segment: Segment, wanted: LogitsRequest) -> SampledToken:
    token, logprob, entropy, scored, *ranking = row
    tokens = ranking[: len(ranking) // 2]
    logprobs = ranking[len(ranking) // 2 :]
    top = list(zip(map(int, tokens[: segment.top]), logprobs, strict=False))
    return SampledToken(int(token), logprob, entropy, top, None if wanted.score is None else scored)


def tempered(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """The logits that each row draws from: divided by its temperature unless it is greedy, then filtered."""
    vocabulary = logits.shape[1]
    device = logits.device
    settings = [
        (s.temperature if s.temperature >= _COLDEST else 1, s.min_p, min(s.top_k, vocabulary) or vocabulary, s.top_p)
        for s in samplings
    ]
    temperature, min_p, top_k, top_p = torch.tensor(settings, dtype=torch.float32, device=device).split(1, dim=1)
    scaled = (logits - logits.amax(dim=1, keepdim=True)) / temperature
    if any(sampling.min_p for sampling in samplings):
        scaled = scaled.masked_fill(scaled < min_p.log(), -math.inf)
    if any(k < vocabulary or p < 1 for _, _, k, p in settings):
        ordered = scaled.sort(dim=1, descending=True).values
        within_k = torch.arange(vocabulary, device=device) < top_k
        mass = ordered.masked_fill(~within_k, -math.inf).softmax(dim=1).cumsum(dim=1)
        last = (within_k & ((mass < top_p) | (top_p >= 1))).sum(dim=1, keepdim=True).minimum(top_k.long() - 1)
        scaled = scaled.masked_fill(scaled < ordered.gather(1, last), -math.inf)
    return scaled


def _draw(logits: Tensor, logits_requests: Sequence[tuple[Segment, LogitsRequest]]) -> tuple[Tensor, Tensor]:
    """Each row's pick, and the logits that its Pick is to describe."""
    samplings = [segment.sampling for segment, _ in logits_requests]
    device = logits.device
    flags = [(sampling.temperature >= _COLDEST, sampling.shaped) for sampling in samplings]
    if not any(map(any, flags)):
        return logits.argmax(dim=1), logits
    scaled = tempered(logits, samplings)
    warm, shaped = torch.tensor(flags, device=device).split(1, dim=1)
    described = torch.where(shaped, scaled, logits)
    if any(is_warm for is_warm, _ in flags):
        keys = torch.tensor([_signed(wanted.key) for _, wanted in logits_requests], device=device)
        scaled = scaled + gumbel(keys, logits.shape[1]) * warm
    return scaled.argmax(dim=1), described


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits
