"""Prometheus metrics. Those that mean the same as vLLM's have its names, so that its dashboards work."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from unmask.engine import Load
from unmask.server.http.request_log import Answered

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Loads = Mapping[tuple[str, str], Load]  # by the model's name and the engine's

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10.0**power for power in range(6) for step in (1, 2, 5)]
_PER_PASS = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12, 16, 32]

# Each field of an engine's Load.
_OF_ENGINES = {
    "running": (GaugeMetricFamily, "vllm:num_requests_running", "Answers in the batch"),
    "waiting": (GaugeMetricFamily, "vllm:num_requests_waiting", "Answers waiting for the batch or for memory"),
    "cache_share": (GaugeMetricFamily, "vllm:kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1"),
    "prompt_tokens": (CounterMetricFamily, "vllm:prompt_tokens", "Prompt tokens, cached or read"),
    "sought_tokens": (CounterMetricFamily, "vllm:prefix_cache_queries", "Prompt tokens sought in the prefix cache"),
    "cached_tokens": (CounterMetricFamily, "vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache"),
    "settled_tokens": (CounterMetricFamily, "vllm:generation_tokens", "Tokens settled"),
    "preemptions": (CounterMetricFamily, "vllm:num_preemptions", "Answers paused for lack of memory"),
    "passes": (CounterMetricFamily, "unmask:forward_passes", "Passes after the prompt, counted for each answer"),
}


def _first_token_s(answer: Answered) -> float:
    return (answer.timings.queue_ms + answer.timings.prompt_ms) / 1000


def _token_s(answer: Answered) -> float | None:
    """The first token comes with the prompt."""
    later_tokens = answer.usage.completion_tokens - 1
    return answer.timings.decode_ms / 1000 / later_tokens if later_tokens > 0 else None


_OF_ANSWERS: dict[str, tuple[str, Sequence[float], Callable[[Answered], float | None]]] = {
    "vllm:request_queue_time_seconds": ("Time waiting", _SECONDS, lambda a: a.timings.queue_ms / 1000),
    "vllm:request_prefill_time_seconds": ("Time reading the prompt", _SECONDS, lambda a: a.timings.prompt_ms / 1000),
    "vllm:request_decode_time_seconds": ("Time writing", _SECONDS, lambda a: a.timings.decode_ms / 1000),
    "vllm:time_to_first_token_seconds": ("Time waiting and reading", _SECONDS, _first_token_s),
    "vllm:request_time_per_output_token_seconds": ("Time writing, for each token", _SECONDS, _token_s),
    "vllm:request_prompt_tokens": ("Tokens in the prompt", _TOKENS, lambda a: a.usage.prompt_tokens),
    "vllm:request_generation_tokens": ("Tokens in the answer", _TOKENS, lambda a: a.usage.completion_tokens),
    "unmask:request_tokens_per_pass": ("Tokens settled by a pass", _PER_PASS, lambda a: a.tokens_per_pass),
}


class Metrics:
    def __init__(self, model: str) -> None:
        """The default `model` has its series from the start, and another from its first answer."""
        self._loads: Loads = {}
        self._registry = own = CollectorRegistry()
        own.register(self)
        ProcessCollector(registry=own)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            made = Histogram(name, meaning, ["model_name"], registry=own, buckets=buckets)
            made.labels(model)
            return made

        self._histograms = [
            (histogram(name, meaning, buckets), value) for name, (meaning, buckets, value) in _OF_ANSWERS.items()
        ]
        self._latency = histogram("vllm:e2e_request_latency_seconds", "Time from arrival to the end", _SECONDS)
        self._finished = Counter("vllm:request_success", "Answers", ["model_name", "finished_reason"], registry=own)
        self._responses = Counter("unmask:http_requests", "Requests, by their status", ["status"], registry=own)

    def count(self, status: int, seconds: float, model: str, answers: Sequence[Answered]) -> None:
        self._responses.labels(status).inc()
        for answer in answers:
            if answer.finish_reason != "cancelled":
                self._finished.labels(model, answer.finish_reason.replace("tool_calls", "stop")).inc()
                self._latency.labels(model).observe(seconds)
                for histogram, measure in self._histograms:
                    if (value := measure(answer)) is not None:
                        histogram.labels(model).observe(value)

    def render(self, loads: Loads) -> bytes:
        self._loads = loads
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for field, (kind, name, meaning) in _OF_ENGINES.items():
            family = kind(name, meaning, labels=["model_name", "engine"])
            for labels, load in self._loads.items():
                family.add_metric(labels, getattr(load, field))
            yield family
        yield self._token_gaps()

    def _token_gaps(self) -> Metric:
        """As in vLLM, tokens that settle together make one gap."""
        meaning = "Time between an answer's outputs"
        family = HistogramMetricFamily("vllm:inter_token_latency_seconds", meaning, labels=["model_name", "engine"])
        for labels, load in self._loads.items():
            gaps = [(milliseconds / 1000, count) for milliseconds, count in load.token_gaps.items()]
            buckets = [
                (floatToGoString(bound), sum(count for gap, count in gaps if gap <= bound))
                for bound in (*_SECONDS, math.inf)
            ]
            family.add_metric(labels, buckets, sum(gap * count for gap, count in gaps))
        return family
