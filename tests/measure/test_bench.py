import contextlib
import copy
import csv
import itertools
import json
import random
import signal
import socket
import threading
import time

import pytest

from tests.support.endpoints import DONE, STYLES, TEXT, WORDS, delta, ending, frame, measure, saying, serving
from unmask.errors import UnmaskError
from unmask.measure import client, summary
from unmask.measure import sample as samples
from unmask.measure.endpoint import Endpoint
from unmask.measure.timeline import Timeline


def recorded(chunks, replacing=False):
    timeline = Timeline(replacing)
    for at, chunk in chunks:
        timeline.add(at, chunk)
    return samples.measure(client.Recording(timeline, seconds=chunks[-1][0]), lambda text: len(text.split()))


def bench(folder, *arguments):
    return measure(folder, "bench", "--lengths", 40, "--concurrency", 1, "--requests", 2, *arguments)


def test_the_same_text_at_the_same_moment_gets_the_same_rate_and_its_true_first_answer(tmp_path, replay):
    with serving(lambda body: replay(STYLES[body["model"]][1])) as server:
        _, result = bench(tmp_path, "--url", server.url, *itertools.chain(*(("--model", name) for name in STYLES)))
    rows = {row["name"]: row for row in result["rows"]}
    for name, (first_answer, _) in STYLES.items():
        assert rows[name]["tokens_per_s"] == pytest.approx({"p50": 40, "p95": 40})
        assert rows[name]["first_answer_s"] == pytest.approx({"p50": first_answer, "p95": first_answer})
        assert (rows[name]["samples"], rows[name]["model"]) == (2, "mock-1")
    assert {name: row["flags"] for name, row in rows.items() if row["flags"]} == {
        "burst": ["one burst, not a stream"],
        "inflated usage": ["usage is 1.95 times the recount"],
    }
    budgets = {body["model"]: body["max_tokens"] for body in server.bodies}
    assert {name for name in STYLES if budgets[name] > 40} == {"hidden reasoning", "shown reasoning", "think tags"}


def test_blocks_do_not_inflate_the_rate_after_the_first_chunk():
    blocks = [(0.25 * (n + 1), delta(content="".join(f"w{n}-{k} " for k in range(64)))) for n in range(4)]
    sample = recorded(blocks)
    assert (sample.tokens, sample.completion_s, sample.after_first_chunk_tokens_per_s) == (256, 1, 256)
    assert (sample.first_chunk_share, sample.longest_stall_s, sample.burst) == (0.25, 0.25, False)


def test_a_burst_has_no_rate_after_its_first_chunk_even_behind_an_early_token():
    assert recorded(STYLES["burst"][1]).after_first_chunk_tokens_per_s is None
    held = recorded([(0.1, delta(content=WORDS[0])), *((2 + n / 1e4, delta(content=w)) for n, w in enumerate(WORDS))])
    assert (held.burst, held.after_first_chunk_tokens_per_s) == (True, None)
    assert held.longest_stall_s == pytest.approx(1.9)


def test_each_character_is_stamped_when_it_last_changed():
    dice = random.Random(0)
    for _ in range(300):
        frames = ["".join(dice.choices("ab", (4, 1), k=dice.randint(1, 9))) for _ in range(6)]
        timeline = Timeline(replacing=dice.random() < 0.5)
        for at, text in enumerate(frames):
            timeline.add(at, frame(text))
        prefixes = [frames[-1][: n + 1] for n in range(len(frames[-1]))]
        truth = [min(at for at in range(6) if all(f.startswith(own) for f in frames[at:])) for own in prefixes]
        answer = timeline.answer()
        assert [at for at, size in answer.arrivals for _ in range(size)] == truth
        assert (answer.text, timeline.characters) == (frames[-1], len(frames[-1]))


def test_a_row_leaves_out_loops_and_failures_and_takes_p95_at_the_slow_end():
    good = [recorded([(seconds, delta(content=TEXT)), (seconds, ending(40, cached=29))]) for seconds in range(1, 22)]
    looping = recorded([(0.01, delta(content="again " * 99)), (0.01, ending(99))])
    failed = samples.Sample(failure="stall: nothing came", setbacks={"stall": 1}, completion_s=0.01)
    row = summary.speed(Endpoint(url="", price=(1, 10)), 1, [*good, looping, failed])
    assert (row.requests, row.samples, row.looping, row.failed) == (23, 21, 1, 1)
    assert (row.completion_s.p50, row.completion_s.p95) == (11, 20)
    assert (row.tokens_per_s.p50, row.tokens_per_s.p95) == pytest.approx((40 / 11, 2))
    assert row.cost_per_task == pytest.approx((22 * 30 + 10 * (21 * 40 + 99)) / 1e6 / 22)
    assert "prompts came mostly from the server's cache" in row.flags


def test_reasoning_that_ends_without_an_answer_is_paid_for():
    good, empty = recorded([(1, delta(content=TEXT)), (1, ending(40))]), recorded([(1, ending(960, reasoning=960))])
    empty.failure = "invalid: the answer is empty"
    assert summary.speed(Endpoint(url="", price=(0, 1000)), 1, [good, empty]).cost_per_task == pytest.approx(1)


def test_the_sustained_rate_leaves_out_the_wait(tmp_path, replay):
    def answer(body):
        tokens = body["max_tokens"]
        at = 3.53 + tokens / 802
        return replay([(at, delta(content=" ".join(map(str, range(tokens))))), (at, ending(tokens))])

    with serving(answer) as server:
        _, result = bench(tmp_path, "--url", server.url, "--lengths", "500,20")
    short, long = result["rows"]
    assert (short["sustained_tokens_per_s"], long["sustained_tokens_per_s"]) == (None, pytest.approx(802))
    assert long["tokens_per_s"]["p50"] == long["throughput_tokens_per_s"] == pytest.approx(120.4, abs=0.05)


def test_endpoints_take_turns_with_the_same_fresh_prompts(tmp_path):
    order = []
    with contextlib.ExitStack() as stack:
        a, b = (stack.enter_context(serving(lambda _, n=n: order.append(n) or saying(TEXT))) for n in "ab")
        for _ in range(2):
            _, result = bench(tmp_path, "--url", a.url, "--url", b.url.removesuffix("/v1"), "--concurrency", "1,2")
    assert "".join(order) == 2 * ("ab" + "abba" + "aabb")
    assert sorted(map(str, a.bodies)) == sorted(map(str, b.bodies))
    assert len({body["messages"][0]["content"][:6] for body in a.bodies}) == len(a.bodies)
    assert (result["version"], result["complete"], len({row["name"] for row in result["rows"]})) == (1, True, 2)
    with (tmp_path / "bench.csv").open(encoding="utf-8-sig") as file:
        rates = [float(row["tokens_per_s_p50"]) for row in csv.DictReader(file)]
    assert rates == pytest.approx([row["tokens_per_s"]["p50"] for row in result["rows"]], rel=1e-5)


def test_a_round_is_in_flight_all_at_once(tmp_path):
    together = threading.Barrier(10, timeout=60)
    with serving(lambda body: (body["max_tokens"] == 40 and together.wait(), saying(TEXT))[1]) as server:
        _, result = bench(tmp_path, "--url", server.url, "--concurrency", 10)
    assert result["rows"][0]["samples"] == 10


@pytest.mark.parametrize("workload", ["json", "tools"])
def test_only_a_valid_answer_is_timed(tmp_path, workload):
    valid = json.dumps({"points": [{"title": "A", "detail": "B"}]})
    texts = iter(["warm", valid, valid[:-1], '{"points": []}'])

    def answer(body):
        text = next(texts)
        if "tools" not in body:
            return saying(text)
        parts = [{"name": "save_notes", "arguments": ""}, {"arguments": text[:9]}, {"arguments": text[9:]}]
        return [*(delta(tool_calls=[{"index": 0, "function": part}]) for part in parts), ending(30), DONE]

    with serving(answer) as server:
        _, result = bench(tmp_path, "--url", server.url, "--workload", workload, "--requests", 3)
    failures = [request["failure"] for request in result["requests"]]
    assert failures == [None, "invalid: it is not JSON", "invalid: it does not fit the schema ([] should be non-empty)"]
    assert result["rows"][0]["samples"] == 1


def test_a_retry_is_recorded_and_stays_on_the_clock(tmp_path):
    replies = iter([saying(TEXT), (429, {"error": {"message": "slow down"}}, {"retry-after": "0.6"}), saying(TEXT)])
    with serving(lambda _: next(replies)) as server:
        (row,) = bench(tmp_path, "--url", server.url, "--requests", 1)[1]["rows"]
    assert (row["samples"], row["setbacks"]) == (1, {"HTTP 429": 1, "retry": 1})
    assert row["first_answer_s"]["p50"] >= 0.6


def test_a_reply_that_is_not_streamed_is_one_burst(tmp_path):
    with serving(lambda _: (200, {"choices": [{"message": {"content": TEXT}}]}, {})) as server:
        (row,) = bench(tmp_path, "--url", server.url)[1]["rows"]
    assert (row["tokens"], row["flags"]) == (40, ["one burst, not a stream", "no usage"])


def dripping(piece):
    while True:
        yield piece
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("misbehave", "limits", "failure"),
    [
        (lambda: (500, {"error": {"message": ["boom"]}}, {}), [], "HTTP 500: ['boom']"),
        (lambda: (429, {"error": "later"}, {"retry-after": "86400"}), ["--retries", 2], "HTTP 429: later"),
        (lambda: (307, {"error": "moved"}, {"location": "/elsewhere"}), [], "HTTP 307"),
        (lambda: dripping(b": keep-alive\n\n"), ["--stall", 0.1], "stall"),
        (lambda: dripping(delta(content="")), ["--timeout", 0.1], "timeout"),
        (lambda: itertools.repeat(delta(content="more " * 999)), [], "endless"),
        (lambda: [delta(content="half")], [], "stream: it ended before the answer did"),
        (lambda: [delta(content="half"), {"error": {"message": "lost"}}], [], "stream: The server failed"),
        (lambda: [delta(content=[1])], [], "stream: A chunk's choices.0.delta.content"),
        (lambda: [ending(10**400), DONE], [], "stream: A chunk's usage.completion_tokens"),
    ],
)
def test_a_bad_endpoint_gives_a_recorded_failure_and_earlier_results_stay(
    tmp_path, monkeypatch, misbehave, limits, failure
):
    def ask(self, request, ask=client.Client.ask):
        """Only the bad request has the short limits, which on a busy machine a good one might miss."""
        patient = copy.copy(self)
        patient._limits = client.RequestLimits()
        return ask(self if request["max_tokens"] == 80 else patient, request)

    monkeypatch.setattr(client.Client, "ask", ask)
    with serving(lambda body: misbehave() if body["max_tokens"] == 80 else saying(TEXT)) as server:
        arguments = ["--url", server.url, "--lengths", "40,80", "--requests", 1, "--retries", 0, *limits]
        outcome, result = bench(tmp_path, *arguments)
    good, bad = result["rows"]
    assert (good["samples"], bad["failed"], bad["tokens_per_s"]) == (1, 1, {"p50": None, "p95": None})
    assert result["requests"][-1]["failure"].startswith(failure)
    assert failure in outcome.stdout


def test_a_hopeless_endpoint_is_given_up_and_the_other_goes_on(tmp_path):
    with (
        socket.socket() as closed,
        serving(lambda _: (503, {"error": "busy"}, {})) as busy,
        serving(lambda _: saying(TEXT)) as good,
    ):
        closed.bind(("127.0.0.1", 0))
        urls = [f"--url={url}" for url in (f"http://127.0.0.1:{closed.getsockname()[1]}", busy.url, good.url)]
        outcome, result = bench(tmp_path, *urls, "--requests", 6, "--retries", 0, "--stall", 5)
    assert result["endpoints"][0]["failure"].startswith(("connection", "stall"))
    assert [(row["requests"], row["samples"]) for row in result["rows"]] == [(3, 0), (6, 6)]
    assert "could be timed" in str(outcome.exception)


def test_an_interrupted_run_keeps_its_results(tmp_path):
    def answer(body):
        if body["max_tokens"] == 80:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            return dripping(b":\n\n")
        return saying(TEXT)

    with serving(answer) as server:
        outcome, result = bench(tmp_path, "--url", server.url, "--lengths", "40,80")
    assert (outcome.exit_code, result["complete"], [row["samples"] for row in result["rows"]]) == (130, False, [2])


def test_the_key_goes_to_its_own_endpoint_and_is_never_written_down(tmp_path, monkeypatch):
    monkeypatch.setenv("UNMASK_API_KEY", "sk-secret")
    with serving(lambda _: (401, {"error": "bad key sk-secret"}, {})) as a, serving(lambda _: saying(TEXT)) as b:
        urls = ["--url", a.url, "--url", b.url]
        assert "several hosts" in str(bench(tmp_path, *urls)[0].exception)
        outcome, result = bench(tmp_path, *urls, "--key-env", "UNMASK_API_KEY", "--key-env", "none")
    assert (set(a.keys), set(b.keys)) == ({"Bearer sk-secret"}, {None})
    assert result["endpoints"][0]["failure"] == "HTTP 401: bad key [key]"
    assert "secret" not in outcome.output + "".join(path.read_text("utf-8") for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--lengths", "20,many"], "--lengths is not a list"),
        (["--concurrency", "0"], "--concurrency is not a list"),
        (["--extra", "[1]"], "--extra is not a JSON object"),
        (["--price", "cheap"], "--price is not two amounts"),
        (["--timeout", "nan"], "not a positive number"),
        (["--key-env", "sk-pasted"], "names no variable"),
        (["--out", "results.csv"], "--out must name"),
        (["--url", "nowhere"], "not a web address"),
        (["--url", "URL?key=1"], "would be written down"),
        (["--url", "URL", *["--model", "m"] * 3], "--url is given 2 times for 3 endpoints"),
        ([], "serves several models (a, b)"),
    ],
)
def test_bad_options_are_named(tmp_path, arguments, message):
    with serving(None, names="ab") as server:
        outcome, _ = bench(tmp_path, "--url", server.url, *(own.replace("URL", server.url) for own in arguments))
    assert isinstance(outcome.exception, UnmaskError)
    assert message in str(outcome.exception)


@pytest.mark.parametrize(("variable", "value"), [("all_proxy", "ftp://me:secret@proxy"), ("SSL_CERT_FILE", "missing")])
def test_a_bad_environment_is_named(monkeypatch, variable, value):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv(variable, value)
    with pytest.raises(UnmaskError, match="proxy or certificates cannot be used"):
        client.Client(Endpoint(url="https://api.invalid/v1"), client.RequestLimits())  # only built: nothing is sent


def test_without_a_url_a_local_server_is_measured_and_stopped(tmp_path, model_folder):
    extras = [f"--extra={json.dumps({'decoding': name})}" for name in ("plain", "verified")]
    outcome, result = bench(tmp_path, "--model", model_folder, "--tokenizer", model_folder, "--lengths", 8, *extras)
    assert outcome.exception is None
    assert [(row["name"], row["samples"]) for row in result["rows"]] == [
        ("tiny (decoding=plain)", 2),
        ("tiny (decoding=verified)", 2),
    ]
    (url,) = {endpoint["url"] for endpoint in result["endpoints"] if "cores" in endpoint["hardware"]}
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(url.split(":")[2].removesuffix("/v1"))))
