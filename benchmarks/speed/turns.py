"""Whole requests. The contenders take turns, so that a slow spell of the machine hits them all."""

import statistics
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tests.support.servers import Contenders, Server, Timed
from unmask.text.loops import loops

Round = Mapping[str, Timed]  # each contender's answer to one prompt

_CHAT = "/v1/chat/completions"


def answer_all(
    contenders: Contenders, prompts: Sequence[str], finalists: Sequence[str] = (), **settings: Any
) -> list[Round]:
    """Of the `finalists`, the slowest so far drops out after each prompt, until one is left."""
    names, rounds = list(contenders), list[Round]()
    for turn, prompt in enumerate(prompts):
        answers = {}
        request = _request(prompt, seed=turn, **settings)
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            server, fields = contenders[name]
            answers[name] = server.post(_CHAT, **request, **fields)
        rounds.append(answers)
        if len(left := [name for name in finalists if name in names]) > 1:
            names.remove(min(left, key=lambda name: _rate(rounds, name)))
    return [{name: answers[name] for name in names} for answers in rounds]


def together(server: Server, prompts: Sequence[str], **settings: Any) -> float:
    """Tokens a second, with a client for each prompt. An answer that loops takes its time but counts for nothing."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as clients:
        answers = list(clients.map(lambda own: server.post(_CHAT, **_request(own, **settings)), prompts))
    return sum(answer.tokens for answer in answers if not loops(answer.text)) / (time.perf_counter() - began)


def _request(prompt: str, thinking: bool = False, **settings: Any) -> dict[str, Any]:
    """Servers differ in whether they think unasked."""
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "chat_template_kwargs": {"enable_thinking": thinking}, **settings}


def _rate(rounds: Sequence[Round], name: str) -> float:
    return sum(answers[name].tokens for answers in rounds) / sum(answers[name].seconds for answers in rounds)


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    """Delivered tokens over wall time. A prompt is dropped for all if any of its answers loops."""
    kept = [answers for answers in rounds if not any(loops(answer.text) for answer in answers.values())]
    if not kept:
        raise SystemExit("Every answer of a workload looped, so it has no speed; use other prompts.")
    rates, per_pass = {}, {}
    for name in kept[0]:
        own = [answers[name] for answers in kept]
        rates[name] = _rate(kept, name)
        if passes := sum(answer.body.get("timings", {}).get("forward_passes", 0) for answer in own):
            per_pass[name] = sum(answer.tokens - 1 for answer in own) / passes
    return {
        "prompts": len(kept),
        "dropped": len(rounds) - len(kept),
        "tokens_per_s": rates,
        "tokens_per_pass": per_pass,
    }


def first_answer_seconds(contenders: Contenders, tokens: Sequence[int], repeats: int = 3) -> dict[str, float]:
    """The median time of a request that asks for one token."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (server, fields) in contenders.items():
            seconds[name].append(server.post("/v1/completions", prompt=tokens, max_tokens=1, **fields).seconds)
    return {name: statistics.median(own) for name, own in seconds.items()}
