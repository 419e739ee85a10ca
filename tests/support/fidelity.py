"""Is the answer still the model's own? Against plain decoding bit for bit, and against float32 transformers."""

import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from unmask.backends.interface import LogitsRequest, SampledToken, Segment
from unmask.backends.native.backend import NativeBackend
from unmask.frontend.runtime import Runtime
from unmask.model import Model
from unmask.storage import Floats

Trace = tuple[list[int], list[bytes]]  # an answer's tokens, and a hash of the logits behind each


def traces(runtime: Runtime, prompts: Sequence[list[int]], batched: bool, **settings: Any) -> list[Trace]:
    assert isinstance(runtime.backend, NativeBackend)
    real_pick, hashes = runtime.backend.sample, {}

    def spy(logits: Floats, token: int, stats: Floats, segment: Segment, wanted: LogitsRequest) -> SampledToken:
        hashes[segment.sampling.seed, segment.rows[wanted.row].position] = hashlib.sha256(logits.data).digest()
        return real_pick(logits, token, stats, segment, wanted)

    with mock.patch.object(runtime.backend, "sample", spy):
        streams = (Model(runtime).stream(prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts))
        answers = [stream.reply().token_ids for stream in (list(streams) if batched else streams)]
    return [
        (answer, [hashes[seed, len(prompt) - 1 + index] for index in range(len(answer))])
        for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
    ]


def exactness(runtime: Runtime, prompts: Sequence[list[int]], max_tokens: int) -> dict[str, int]:
    """Verified against plain: greedy and seeded, alone and batched, with and without prefix reuse."""
    equal = []
    for sampling in ({"temperature": 0}, {"temperature": 0.75, "top_p": 0.95}):
        settings = {"max_tokens": max_tokens, **sampling}
        plain = traces(runtime, prompts, False, decoding="plain", cache_prompt=False, **settings)
        for reuse, batched in itertools.product((False, True), repeat=2):
            verified = traces(runtime, prompts, batched, decoding="verified", cache_prompt=reuse, **settings)
            equal += [ours == theirs for ours, theirs in zip(verified, plain, strict=True)]
    return {"answers": len(equal), "identical": sum(equal)}


def constrained(model: Model, prompts: Sequence[str], max_tokens: int) -> dict[str, int]:
    """Verified against plain, greedy and seeded: under a schema, and while thinking."""
    fields = {"answer": {"type": "string"}, "steps": {"type": "array", "items": {"type": "string"}}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}
    kinds: list[dict[str, Any]] = [shaped, {"reasoning_effort": "high"}]
    cases = list(itertools.product(prompts, kinds, (0, 0.75)))

    def answers(decoding: str) -> list[list[int]]:
        settings = {"decoding": decoding, "max_tokens": max_tokens, "seed": 1}
        streams = (
            model.stream([{"role": "user", "content": prompt}], temperature=temperature, **kind, **settings)
            for prompt, kind, temperature in cases
        )
        # Plain answers are batched, which is quick. Verified ones go alone, where the most is drafted.
        return [stream.reply().token_ids for stream in (list(streams) if decoding == "plain" else streams)]

    equal = [ours == theirs for ours, theirs in zip(answers("verified"), answers("plain"), strict=True)]
    return {"answers": len(equal), "identical": sum(equal)}


def agreement(folder: Path, exchanges: Sequence[tuple[list[int], list[int]]]) -> dict[str, int]:
    """Counts the greedy answers' tokens that float32 transformers also puts first, given the same prefix."""
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    same = 0
    for prompt, answer in exchanges:
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        same += int((logits.argmax(dim=1) == torch.tensor(answer)).sum())
    return {"tokens": sum(len(answer) for _, answer in exchanges), "same": same}
