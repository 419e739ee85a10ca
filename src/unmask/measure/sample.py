"""The figures of one request, by definitions that no chunking, buffering or `usage` can raise."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from pydantic import BaseModel
from tokenizers import Tokenizer

from unmask.errors import UnmaskError
from unmask.loading import hub
from unmask.measure.client import Recording
from unmask.measure.redaction import scrub
from unmask.measure.timeline import ClaimedUsage, RebuiltAnswer, StreamedCall
from unmask.text.loops import loops

Count = Callable[[str], int]

_BURST_SHARE = 0.9
_BURST_WINDOW_S = 0.05
_MIN_BURST_TOKENS = 16


class Sample(BaseModel):
    failure: str | None = None
    setbacks: dict[str, int] = {}
    completion_s: float
    first_answer_s: float | None = None
    longest_stall_s: float | None = None
    tokens: int = 0
    reasoning_tokens: int = 0  # recounted, where the reasoning is shown
    after_first_chunk_tokens_per_s: float | None = None
    first_chunk_share: float | None = None
    burst: bool = False
    loops: bool = False
    finish_reason: str | None = None
    model: str = ""  # as the reply names it
    fingerprint: str = ""
    usage: ClaimedUsage = ClaimedUsage()
    text: str = ""
    calls: list[StreamedCall] = []

    @property
    def timed(self) -> bool:
        return not self.failure and not self.loops and self.tokens > 0

    @property
    def cut(self) -> bool:
        return self.finish_reason == "length"


def token_counter(source: str) -> Count:
    path = hub.single_file(source, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_buffer(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except (OSError, ValueError) as error:
        raise UnmaskError(
            f"{path} cannot be read as a tokenizer; give --tokenizer a model's name or folder."
        ) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def measure(recording: Recording, count: Count) -> Sample:
    sample = Sample(failure=recording.failure, setbacks=recording.setbacks, completion_s=recording.seconds)
    if recording.failure:
        return sample
    timeline = recording.timeline
    answer = timeline.answer()
    hide = partial(scrub, secrets=recording.secrets)
    sample.text = hide(answer.text)
    sample.calls = [StreamedCall(name=hide(call.name), arguments=hide(call.arguments)) for call in answer.calls]
    sample.loops = loops(answer.delivered)
    sample.tokens = count(answer.delivered)
    sample.reasoning_tokens = count(answer.reasoning)
    sample.usage = timeline.usage
    sample.finish_reason = timeline.finish_reason
    sample.model = hide(timeline.model)
    sample.fingerprint = timeline.fingerprint
    if answer.arrivals:
        _time(sample, answer, count)
    return sample


def _time(sample: Sample, answer: RebuiltAnswer, count: Count) -> None:
    times = [at for at, _ in answer.arrivals]
    first = times[0]
    sample.first_answer_s = first
    opening = count(answer.delivered[: sum(size for at, size in answer.arrivals if at == first)])
    sample.first_chunk_share = min(1, opening / max(1, sample.tokens))
    # Behind a long queue a short answer also comes in a small share of the time, so the window is brief as well.
    window = min(_BURST_WINDOW_S, 0.05 * sample.completion_s)
    sample.burst = sample.tokens >= _MIN_BURST_TOKENS and _densest_share(answer.arrivals, window) >= _BURST_SHARE
    if times[-1] > first:
        sample.longest_stall_s = max(later - earlier for earlier, later in pairwise([*times, sample.completion_s]))
        if not sample.burst:
            sample.after_first_chunk_tokens_per_s = max(0, sample.tokens - opening) / (times[-1] - first)


def _densest_share(arrivals: Sequence[tuple[float, int]], window_s: float) -> float:
    """The largest share of the answer that came within one window."""
    most = inside = oldest = 0
    for at, size in arrivals:
        inside += size
        while at - arrivals[oldest][0] > window_s:
            inside -= arrivals[oldest][1]
            oldest += 1
        most = max(most, inside)
    return most / sum(size for _, size in arrivals)
