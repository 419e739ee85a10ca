"""Endpoints of known character, measured and ranked as someone choosing between them would."""

import itertools
import random
import re
from collections import Counter

import pytest

from tests.support.browsing import browsing
from tests.support.endpoints import DONE, TEXT, WORDS, delta, ending, invoke, measure, ranked, read_csv, saying, serving


def models(*names):
    return list(itertools.chain(*(("--model", name) for name in names)))


def streamed(seconds, first=0.1, words=WORDS, reason="stop"):
    parts = ["".join(words[n : n + 10]) for n in range(0, len(words), 10)]
    step = (seconds - first) / max(1, len(parts) - 1)
    chunks = [(first + n * step, delta(content=part)) for n, part in enumerate(parts)]
    return [*chunks, (seconds, ending(len(words), reason))]


def bench(folder, url, *arguments):
    return measure(folder, "bench", "--url", url, "--lengths", 40, "--concurrency", 1, *arguments)


def places(rows):
    return {row["model"]: row["rank"] or row["unranked_because"] for row in rows}


def test_each_kind_of_endpoint_lands_where_it_should(tmp_path, replay):
    asked = Counter()

    def answer(body):
        name = body["model"]
        asked[name] += 1
        is_bad_turn = asked[name] % 5 in (2, 4)
        if name == "flaky" and is_bad_turn:
            return 500, {"error": "down"}, {}
        if name == "aborting" and is_bad_turn:
            return [delta(content=TEXT), ending(40, ("abort", "error")[asked[name] % 2]), DONE]
        chunks = {
            "steady": streamed(1),
            "bursty": streamed(1, first=1),
            "slow": streamed(3, first=0.3),
            "short": streamed(0.02, first=0.01, words=WORDS[:6]),
        }
        return replay(chunks.get(name, streamed(0.2)))

    names = ("steady", "bursty", "slow", "short", "flaky", "aborting")
    with serving(answer) as server:
        _, result = bench(tmp_path, server.url, *models(*names), "--retries", 0)
    left_out = {
        "short": "Its answers held 6 tokens, far from 40",
        "flaky": "Its success, 60%, is under the floor of 90%",
        "aborting": "Its success, 60%, is under the floor of 90%",
    }
    assert "one burst, not a stream" in result["rows"][1]["flags"]
    for source in ("bench.json", "bench.csv"):
        _, rows, page = ranked(tmp_path, tmp_path / source)
        assert places(rows) == {"steady": "1", "bursty": "1", "slow": "3"} | left_out
        assert all(reason in page for reason in left_out.values())
    by_wait = places(ranked(tmp_path, tmp_path / "bench.json", "--by", "first-answer")[1])
    assert by_wait == {"steady": "1", "slow": "2", "bursty": "3"} | left_out
    assert places(ranked(tmp_path, tmp_path / "bench.json", "--min-success", 50)[1])["flaky"] == "1"


def test_retries_do_not_hide_a_flaky_endpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("unmask.measure.client._FIRST_PAUSE_S", 0)
    fails = itertools.cycle([False, True, False, True, False])

    def answer(body):
        return (503, {"error": "down"}, {}) if body["model"] == "flaky" and next(fails) else saying(TEXT)

    with serving(answer) as server:
        _, result = bench(tmp_path, server.url, *models("steady", "flaky"), "--requests", 6)
    assert [row["failed"] for row in result["rows"]] == [0, 0]
    for source in ("bench.json", "bench.csv"):
        rows = ranked(tmp_path, tmp_path / source)[1]
        assert places(rows) == {"steady": "1", "flaky": "Its success, 60%, is under the floor of 90%"}


def test_twins_tie_and_a_clearly_slower_third_does_not(tmp_path, replay):
    dice = random.Random(0)

    def answer(body):
        return replay(streamed(dice.lognormvariate(0, 0.2) * (2 if body["model"] == "slow" else 1))[-2:])

    outcomes = []
    with serving(answer) as server:
        for _ in range(10):
            bench(tmp_path, server.url, *models("a", "b", "slow"), "--lengths", 10)
            outcomes.append(places(ranked(tmp_path, tmp_path / "bench.json")[1]))
    assert outcomes.count({"a": "1", "b": "1", "slow": "3"}) >= 9


def test_a_table_is_ordered_by_what_was_asked_for(tmp_path, replay):
    tail = itertools.cycle([0.5] * 9 + [60])

    def answer(body):
        return replay(streamed(next(tail) if body["model"] == "spiky" else 3))

    with serving(answer) as server:
        prices = ["--price", "1,1", "--price", "1,9"]
        bench(tmp_path, server.url, *models("spiky", "even"), *prices, "--requests", 40, "--hardware", "a mock")
    orders = {by: ranked(tmp_path, tmp_path / "bench.json", "--by", by)[1] for by in ("rate", "p95", "cost")}
    assert {by: rows[0]["model"] for by, rows in orders.items()} == {"rate": "spiky", "p95": "even", "cost": "spiky"}
    assert [float(row["cost_per_task"]) for row in orders["cost"]] == pytest.approx([70e-6, 390e-6])
    assert (orders["p95"][0]["completion_s_p95"], orders["p95"][0]["served_model"]) == ("3.0", "mock-1")
    row = read_csv(tmp_path / "bench.csv")[0]
    assert (row["url"], row["hardware"], row["date"][:2]) == (server.url, "a mock", "20")


def test_a_sustained_rate_that_cannot_be_true_is_flagged(tmp_path, replay):
    def answer(body):  # the short answer waits, so that the long one seems to take hardly longer
        return replay(streamed(1, first=1, words=WORDS[:10]) if body["max_tokens"] == 10 else streamed(1.1))

    with serving(answer) as server:
        row = bench(tmp_path, server.url, "--lengths", "10,40", "--requests", 2)[1]["rows"][1]
    assert row["sustained_tokens_per_s"] is None
    assert "300 tok/s cannot be true" in row["flags"][0]


def test_two_artifacts_are_never_pooled(tmp_path):
    def answer(body):
        fingerprint = next(fingerprints) if body["model"] == "changing" else "fp_0"
        return [delta(content=TEXT) | {"system_fingerprint": fingerprint}, ending(40), DONE]

    runs = {"mixed": ["fp_1", "fp_2"], "old": ["fp_1"], "new": ["fp_2"]}
    with serving(answer) as server:
        for run, own in runs.items():
            fingerprints = itertools.cycle(own)
            (tmp_path / run).mkdir()
            bench(tmp_path / run, server.url, *models("fixed", "changing"), "--requests", 2)
    rows = ranked(tmp_path, *(tmp_path / run / "bench.json" for run in runs))[1]
    assert [(row["model"], row["system_fingerprint"]) for row in rows if row["rank"] and row["model"] != "fixed"] == [
        ("changing [mock-1 fp_1]", "fp_1"),
        ("changing [mock-1 fp_2]", "fp_2"),
    ]
    assert "Several models or fingerprints answered" in places(rows)["changing"]


def test_the_page_shows_what_a_choice_needs_and_keeps_answers_as_text(tmp_path, chromium):
    markup = "<img src=x onerror=alert(1)></p><h1>"
    (tasks := tmp_path / "tasks.csv").write_text("prompt,expected\n" + "".join(f"Say {n},{n}\n" for n in range(20)))

    def answer(body):
        number = int(body["messages"][0]["content"][4:])
        return saying(str(number) if body["model"] == "good" or number < 5 else markup + "x" * 300)

    with serving(answer) as server:
        endpoints = [*models("good", f"={markup}"), "--price", "1000,0", "--hardware", "a mock"]
        _, result = measure(tmp_path, "eval", tasks, "--url", server.url, *endpoints)
    _, rows, _ = ranked(tmp_path, tmp_path / "eval.json")
    assert [(row["rank"], row["model"], row["cost_per_right_answer"]) for row in rows] == [
        ("1", "good", "0.03"),
        ("2", f"'={markup}", "0.12"),
    ]
    with browsing() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 700})
        loaded = []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto((tmp_path / "rank.html").as_uri())
        assert loaded == [page.url]
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert (page.locator("img").count(), page.locator("h1").count(), page.locator("circle").count()) == (0, 1, 2)
        assert page.locator("a").get_attribute("href") == "rank.csv"
        assert page.locator(".answers .text").nth(1).inner_text().startswith(markup)
        first = page.locator("tbody tr").first
        assert all(text in first.inner_text() for text in ("mock-1", "a mock", result["date"][:10]))
        headings = " ".join(cell.get_attribute("data-heading") for cell in first.locator(".number").all())
        assert re.search("Score.*Success.*First answer.*p50.*p95.*tok/s.*Cost a right answer", headings)


def test_a_floor_that_looks_like_a_share_is_refused():
    assert "is a percentage" in str(invoke("rank", "--min-success", 0.9).exception)
