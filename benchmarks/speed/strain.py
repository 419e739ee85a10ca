"""`verified` against `plain` where it has the least to gain: when drafts fail, and late in a long context."""

from collections.abc import Sequence
from typing import Any

from benchmarks.speed.turns import answer_all, summarise
from tests.support.servers import Contenders
from unmask.loading.tokenizer import Tokenizer

CONTEXT = 4000
HOPELESS_TEMPERATURE = 2
_ANSWER_TOKENS = 64
_QUESTIONS = (
    "In plain words, what is this code for, and who might use it?",
    "Suggest three improvements to this code, and say why each matters.",
    "Explain how you would test this code.",
    "Write a short announcement of this code for people who do not program.",
)
_CHINESE = (
    "为什么秋天树叶会变色?",
    "给一位刚搬来的邻居写一段欢迎的话。",
    "学习一门新语言有哪些好方法?",
)


def in_chinese(contenders: Contenders) -> dict[str, Any]:
    return summarise(answer_all(contenders, _CHINESE, max_tokens=_ANSWER_TOKENS))


def at_random(contenders: Contenders, prompts: Sequence[str]) -> dict[str, Any]:
    unfiltered: dict[str, Any] = {"temperature": HOPELESS_TEMPERATURE, "top_p": 1, "top_k": 0}
    return summarise(answer_all(contenders, prompts, max_tokens=_ANSWER_TOKENS, ignore_eos=True, **unfiltered))


def late(contenders: Contenders, tokenizer: Tokenizer, text: Sequence[int]) -> dict[str, Any]:
    """Each prompt is in the model's prefix cache, so a timed request only writes. A draft model must read it."""
    overhead = len(tokenizer.encode_chat([{"role": "user", "content": _QUESTIONS[0]}]))
    rounds = []
    for question in _QUESTIONS:
        prompt = [f"{tokenizer.decode(text[: CONTEXT - overhead])}\n\n{question}"]
        answer_all(contenders, prompt, max_tokens=1, cache_prompt=True)
        rounds += answer_all(contenders, prompt, max_tokens=_ANSWER_TOKENS, cache_prompt=True)
    return summarise(rounds)
