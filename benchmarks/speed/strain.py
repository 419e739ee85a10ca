"""`verified` against `plain` where it has the least to gain: when drafts fail, and late in a long context."""

from collections.abc import Sequence
from typing import Any

from benchmarks.speed.turns import answer_all, summarise
from tests.support.servers import Contenders
from unmask.loading.tokenizer import Tokenizer

CONTEXTS = (100, 4000)
HOPELESS_TEMPERATURE = 2
_ANSWER_TOKENS = 96
_QUESTIONS = (
    "In plain words, what is this code for, and who might use it?",
    "Suggest three improvements to this code, and say why each matters.",
    "Explain how you would test this code.",
    "Write a short announcement of this code for people who do not program.",
)


def failing_drafts(contenders: Contenders, prompts: Sequence[str]) -> dict[str, Any]:
    settings = {"temperature": HOPELESS_TEMPERATURE, "max_tokens": _ANSWER_TOKENS, "ignore_eos": True}
    return summarise(answer_all(contenders, prompts, **settings))


def by_context(contenders: Contenders, tokenizer: Tokenizer, text: Sequence[int]) -> dict[int, dict[str, Any]]:
    """Each prompt is read into the prefix cache first, so that the timed request only writes."""
    overhead = len(tokenizer.encode_chat([{"role": "user", "content": _QUESTIONS[0]}]))
    rounds: dict[int, list[Any]] = {context: [] for context in CONTEXTS}
    for question in _QUESTIONS:
        for context in CONTEXTS:
            prompt = [f"{tokenizer.decode(text[: context - overhead])}\n\n{question}"]
            answer_all(contenders, prompt, max_tokens=1, cache_prompt=True)
            rounds[context] += answer_all(contenders, prompt, max_tokens=_ANSWER_TOKENS, cache_prompt=True)
    return {context: summarise(own) for context, own in rounds.items()}
