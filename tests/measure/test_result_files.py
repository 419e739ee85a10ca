"""Nothing is lost or leaked. The files in version1/ were written by the first release, against mocks."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.support.endpoints import TEXT, invoke, measure, ranked, saying, serving
from unmask.measure import local, output
from unmask.measure.results import parse_result

VERSION_1 = Path(__file__).with_name("version1")
QUICK = {"bench": ["--lengths", 40, "--concurrency", 1, "--requests", 1], "eval": ["story", "--limit", 2]}


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("name", ["bench.json", "eval.json"])
def test_a_result_of_version_1_opens_whole(name):
    text = (VERSION_1 / name).read_text("utf-8")
    assert holds(parse_result(text, VERSION_1 / name).model_dump(mode="json"), json.loads(text))


def test_results_of_version_1_are_ranked_by_todays_rules(tmp_path):
    rows = ranked(tmp_path, VERSION_1 / "bench.json", VERSION_1 / "eval.json")[1]
    assert [(row["model"], row["rank"], row["success"][:4]) for row in rows] == [
        ("fast", "1", "1.0"),
        ("slow", "2", "1.0"),
        ("aborting", "", "0.5"),
        ("mock", "", "0.66"),
    ]
    from_sheets = ranked(tmp_path, VERSION_1 / "bench.csv", VERSION_1 / "eval.csv")[1]
    assert {(row["model"], row["output_tok_s"]) for row in from_sheets} == {
        (row["model"], row["output_tok_s"]) for row in rows
    }


def test_a_run_of_version_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "run"))
    with serving(lambda _: saying("Three.")) as server:
        monkeypatch.setattr(local, "_serving", lambda *_: contextlib.nullcontext(server.url))
        _, result = measure(Path(), "eval", "story", "--model", "mock", "--limit", 3, overwrite=False)
    assert [item["answers"] for item in result["items"]] == [["One."], ["Two."], ["Three."]]


@pytest.mark.parametrize("name", ["bench.json", "bench.csv", "eval.json", "eval.csv", "eval.json.unfinished"])
def test_no_file_is_replaced_unasked(tmp_path, name):
    command = name.partition(".")[0]
    (file := tmp_path / name).write_text('"mine"')
    with serving(lambda _: saying(TEXT)) as server:
        arguments = [command, *QUICK[command], "--url", server.url]
        outcome, _ = measure(tmp_path, *arguments, overwrite=False)
        assert f"This would replace {file}" in str(outcome.exception)
        assert (server.bodies, file.read_text()) == ([], '"mine"')
        assert measure(tmp_path, *arguments, overwrite=True)[1]["complete"]


@pytest.mark.parametrize("name", ["rank.html", "rank.csv"])
def test_no_ranking_is_replaced_unasked(tmp_path, name):
    (file := tmp_path / name).write_text("mine")
    assert f"This would replace {file}" in str(invoke("rank", "--out", tmp_path / "rank.html").exception)
    assert file.read_text() == "mine"


def test_another_runs_journal_is_left_alone(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    with serving(lambda _: saying(TEXT)) as server:
        outcome, _ = measure(tmp_path, "eval", "wifi", "--url", server.url, overwrite=False)
    assert ("holds 2 answers of another run" in str(outcome.exception), server.bodies) == (True, [])
    assert all((tmp_path / file.name).read_bytes() == file.read_bytes() for file in VERSION_1.iterdir())


def test_two_runs_never_share_their_files(tmp_path):
    with output.reserved(tmp_path / "bench.json"), serving(None) as server:
        outcome, _ = measure(tmp_path, "bench", "--url", server.url)
    assert "Another run is writing" in str(outcome.exception)


@pytest.mark.parametrize("command", QUICK)
def test_no_secret_in_extra_reaches_a_file(tmp_path, command):
    extra = {"api_key": "hush-0123456", "headers": {"Authorization": "Bearer hush-7654321"}, "top_k": 5}

    def quoting(body):
        said = f"{body['api_key']} and {body['headers']}"
        return saying(said) if len(server.bodies) % 2 else (400, {"error": said}, {})

    with serving(quoting) as server:
        extras = ["--extra", json.dumps(extra), "--extra", json.dumps(extra | {"api_key": "hush-other-key"})]
        outcome, result = measure(tmp_path, command, *QUICK[command], "--url", server.url, *extras)
    assert server.bodies[0].items() >= extra.items()
    assert result["endpoints"][0]["extra"] == {"api_key": "[key]", "headers": {"Authorization": "[key]"}, "top_k": 5}
    assert "hush" not in outcome.output + "".join(path.read_text("utf-8") for path in tmp_path.iterdir())
