import csv
import io
import json
import random
import re

import pytest

from tests.support.endpoints import TEXT, invoke, measure, ranked, saying, serving
from unmask.errors import UnmaskError
from unmask.measure.rank import cells
from unmask.measure.rank.ranking import rank
from unmask.measure.rank.sources import PUBLISHED, read_entries

HEADER = "model,first_answer_s,output_tok_s,workload,timing_boundary,evidence_tier,date,source"


@pytest.fixture
def read(tmp_path):
    def read_one(content):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_entries([tmp_path / "in.csv"])

    return read_one


def test_of_the_published_figures_only_the_shared_feed_is_ranked(tmp_path):
    printed, rows, page = ranked(tmp_path)
    assert [(row["rank"], row["model"]) for row in rows if row["rank"]] == [("1", "Celeris-1"), ("2", "Mercury 2")]
    assert float(rows[1]["end_to_end_tok_s"]) == pytest.approx(500 / (3.53 + 500 / 802), rel=1e-5)
    others = {row["model"]: row for row in rows if row["unranked_because"]}
    tiers = [others[model]["tier"] for model in ("Gemini Diffusion", "DiffusionGemma", "LLaDA", "Dream 7B")]
    assert tiers == ["provider report", "provider report", "paper", "paper"]
    assert (others["LLaDA"]["output_tok_s"], others["DiffusionGemma"]["output_tok_s"]) == ("", ">1000")
    assert (len(rows), all(row["source"] for row in rows), any(row["score"] for row in rows)) == (29, True, False)
    assert re.findall(r"<script|\bsrc=|\bhref=[^>]*|url\(|@import", page) == ['href="rank.csv"']
    assert "listed once for each figure" in printed
    assert all(f"run {n} of 6" in " ".join(printed.split()) for n in range(1, 7))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("C,1,900,chat,after the first token,shared,2026-01-02,other feed", "Nothing else shares"),
        ("C,1,900,code,after the first token,shared,2026-01-02,feed", "Nothing else shares"),
        ("C,1,900,chat,whole request,shared,2026-01-02,feed", "Nothing else shares"),
        ("C,1,900,chat,after the first token,shared,2026-01-03,feed", "Nothing else shares"),
        ("C,1,900,chat,after the first token,provider report,2026-01-02,feed", "provider's own"),
        ("C,1,900,chat,after the first token,,2026-01-02,feed", "Described"),
        ("C,1,n/a,chat,after the first token,shared,2026-01-02,feed", "No rate"),
        ("C,,900,chat,after the first token,shared,2026-01-02,feed", "omits the wait"),
        ("C,1,900+,chat,after the first token,shared,2026-01-02,feed", "only a bound"),
        ("C,1,900,chat,,shared,2026-01-02,feed", "boundary is not stated"),
        ("C,1,900,chat,after the first token,shared,2026-01-02,", "No feed"),
    ],
)
def test_what_is_not_comparable_is_listed_with_the_reason(read, row, reason):
    same = "chat,after the first token,shared,2026-01-02,feed"
    ranking = rank(read(f"{HEADER}\nSlow start,9,2000,{same}\nA,1,250,{same}\nB,2,500,{same.upper()}\n{row}\n"))
    ((entry, why),), (league,) = ranking.unranked, ranking.leagues
    assert [(place, entry.model) for place, entry in league.places] == [(1, "A"), (1, "B"), (3, "Slow start")]
    assert entry.model == "C"
    assert reason in why


def test_results_are_ranked_within_their_run_and_scores_only_where_intervals_part(tmp_path):
    help_text = "Turn on the thermostat. Tap Wi-Fi. Pick your network. Type the password. " + " ".join(
        f"Do step {n}." for n in range(12)
    )
    with serving(lambda body: saying(TEXT if body["model"] == "bad" else help_text)) as server:
        endpoints = ["--url", server.url, "--model", "bad", "--model", "good", "--model", "also good"]
        measure(tmp_path, "bench", *endpoints[:4], "--lengths", "40", "--concurrency", 1, "--requests", 1)
        (tmp_path / "bench.json").rename(tmp_path / "alone.json")
        measure(tmp_path, "bench", *endpoints, "--lengths", "40,50", "--concurrency", 1, "--requests", 1)
        measure(tmp_path, "eval", "wifi", *endpoints)
    _, rows, page = ranked(tmp_path, *(tmp_path / f"{name}.json" for name in ("alone", "bench", "bench", "eval")))
    assert [row["group"] for row in rows] == [*"111222333", ""]
    rates = [float(row["end_to_end_tok_s"]) for row in rows[:3]]
    assert rates == sorted(rates, reverse=True)
    assert [(row["model"], row["rank"]) for row in rows[6:9]] == [("good", "1"), ("also good", "1"), ("bad", "3")]
    assert page.count("<svg") == 5  # two kinds for each bench run, and quality


def test_names_stay_text(tmp_path):
    names = ["<script>alert(1)</script>", '=HYPERLINK("x")', "@SUM(1)", "[red]\x1b[2Jx", "a;=1+1", "{{ 7 * 7 }}"]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [HEADER.split(","), *([name, 1, 9, '"><b>', "after first", "shared", "", "<b>"] for name in names)]
        )
    printed, rows, page = ranked(tmp_path, tmp_path / "in.csv")
    assert not re.search("<script|<b>", page)
    assert all(text in page for text in ("&lt;script&gt;alert(1)", "{{ 7 * 7 }}"))
    assert [row["model"] for row in rows[:3]] == [names[0], f"'{names[1]}", "'@SUM(1)"]
    assert '"a;=1+1"' in (tmp_path / "rank.csv").read_text("utf-8")
    assert "[red] [2Jx" in printed


@pytest.mark.parametrize("seed", range(40))
def test_a_csv_as_people_save_it_reads_as_the_clean_one(read, seed):
    dice = random.Random(seed)
    header, *rows = csv.reader(io.StringIO(PUBLISHED.read_text("utf-8")))
    separator, european = dice.choice(",;\t"), dice.random() < 0.5
    day = dice.choice(["18.04.2025", "4/18/25", "18 Apr 2025", "Friday, April 18th, 2025", "2025/4/18 00:00", "45765"])
    for row in rows:
        row[1], row[8] = row[1] and row[1] + dice.choice(["", " s"]), row[8] and day
        row[2] = (row[2] and f"{float(row[2]):,g}{dice.choice(['', ' tok/s', ' Tokens per second'])}") or "N/A"
        row[1:3] = [cell.translate(str.maketrans(",.", ".,")) if european else cell for cell in row[1:3]]
        row[0], row[6] = f" {row[0]}\xa0", row[6].upper()
    header = [dice.choice([name, name.upper(), name.replace("_", " ").title()]) for name in header]
    order, text = dice.sample(range(10), 10), io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=dice.choice(["\n", "\r\n", "\r"]))
    writer.writerows(dice.choice([[], [["Model speeds, café edition"], []]]))
    for row in [header, *rows]:
        writer.writerows([[row[n] for n in order], *dice.choice([[], [], [[]], [[""] * 10]])])
    assert read(text.getvalue().encode(dice.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))) == read_entries(
        [PUBLISHED]
    )


@pytest.mark.parametrize(
    ("content", "first_answer", "rate"),
    [
        ('model,first_answer_s,output_tok_s\nA,640 ms,"2,086 tok/s"', 0.64, 2086),
        ("Model;TTFT (ms);Tokens/s\nA;640;2 086", 0.64, 2086),
        ("Model,Time to first token (s),Throughput (tokens/s)\nA,0.64,802", 0.64, 802),
        ("model,First token (ms),first_answer_s,throughput,output_tok_s\nA,5,0.64,9000,802", 0.64, 802),
        ("sep=;\nmodel;first answer;rate\nA;1,234;~802,5", 1.234, 802.5),
        ("model,first_answer_s,output_tok_s\nA,1.234,2.086E+03\nTotal,1.234,2086", 1.234, 2086),
    ],
)
def test_numbers_keep_their_value(read, content, first_answer, rate):
    (entry,) = read(content)
    assert (entry.first_answer.value, entry.rate.value) == pytest.approx((first_answer, rate))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model;first_answer_s;output_tok_s\nA;0,64;2,086 tok/s", "Line 2 .* '2,086 tok/s' may mean 2086 or 2.0860"),
        ("model;output_tok_s\n\nA;2.086", "Line 3 .* '2.086' may mean"),
        ("model,output_tok_s,date\nA,9,01/02/2025", "Line 2 .* '01/02/2025' may have the day or the month first"),
        ("model,output_tok_s,date\nA,9,2025-02-30", "is not a date"),
        ("model,output_tok_s,source\nA,9,\nB,2,086,", "Line 3 .* more cells than the header"),
        ('model,output_tok_s\n"A,9\nB,8', "Line 2 .* stray quote"),
        ("model,output_tok_s\nA,0", "leave the cell empty"),
        ("model,output_tok_s\nA,-5", "not a positive number"),
        ("model,output_tok_s\nA,5 words/s", "not a rate"),
        ("model,output_tok_s\n,5", "name the model"),
        ("model,output_tok_s,tier\nA,5,rumour", "'rumour' is no tier"),
        ("model,speed,rate\nA,5,6", "two columns for output_tok_s"),
        ("model,output_tok_s\n", "holds no rows"),
        ("model,output_tok_s\n" + "A,5\n" * 10_001, "over 10000 rows"),
        ("name,price\nA,5", "has no header"),
        (b"PK\3\4\0\xff", "not UTF-8 text"),
        ('{"rows": []', "not valid JSON"),
        ('{"rows": []}', "not a result file"),
        (json.dumps({"format": "unmask-bench", "version": 2, "run": "", "date": ""}), "version 2, not 1"),
        (json.dumps({"format": "unmask-bench", "version": 1, "run": "", "date": "soon"}), "'date' in .* is invalid"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_ambiguous_or_wrong_is_named(read, content, message):
    with pytest.raises(UnmaskError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "model,output_tok_s\nOpen models,\nA,5\n# C,7\nB,n/a\n-,-",
        "place,model,output_tok_s\n#1,A,5\n#2,B,4",
        "output_tok_s,model,source\n5,A,\n#N/A,B,",
    ],
)
def test_headings_and_comments_are_skipped_but_no_model_is(read, content):
    assert [entry.model for entry in read(content)] == ["A", "B"]


def test_an_endpoint_that_a_run_never_reached_is_listed(read):
    result = {"format": "unmask-bench", "version": 1, "run": "r", "date": "2025-04-18", "settings": {}}
    ((entry, why),) = rank(read(json.dumps(result | {"endpoints": [{"name": "A", "url": ""}]}))).unranked
    assert (entry.model, entry.note, why) == ("A", "The run ended before its turn", "No rate is known")


def test_any_cell_is_read_or_refused():
    dice, outcomes = random.Random(0), set()
    parts = [*"0123456789.,/-' >+e", "2025", "13", "ms", "may", "٣", "²"]
    for _ in range(2000):
        cell = "".join(dice.choices(parts, k=dice.randint(1, 7)))
        for reader in (cells.seconds, cells.rate, cells.date):
            try:
                outcomes.add(type(reader(cell, set())))
            except cells.CellError:
                outcomes.add(None)
    assert outcomes == {cells.Amount, str, None}


def test_the_ranking_never_replaces_its_own_input(tmp_path):
    (tmp_path / "speeds.csv").write_text(content := "model,output_tok_s\nA,5")
    outcome = invoke("rank", tmp_path / "speeds.csv", "--out", tmp_path / "speeds.html")
    assert "would be written over" in str(outcome.exception)
    assert (tmp_path / "speeds.csv").read_text() == content
