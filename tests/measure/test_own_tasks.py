import csv
import io
import json
import random
import signal
import threading
from pathlib import Path

import pytest

from tests.support.endpoints import DONE, TEXT, delta, ending, measure, ranked, saying, serving
from unmask.measure.quality.user_tasks import faults
from unmask.measure.sample import Sample
from unmask.measure.task_file import UserTask, read_tasks
from unmask.measure.timeline import StreamedCall

EXAMPLE = Path(__file__).parents[2] / "examples" / "tasks.jsonl"
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]


def write_tasks(folder, count):
    (file := folder / "tasks.jsonl").write_text(
        "\n".join(json.dumps({"id": f"t{n}", "prompt": str(n), "expected": n}) for n in range(count))
    )
    return file


def echo(body):
    return saying(body["messages"][-1]["content"])


def add(arguments):
    return [StreamedCall(name="add", arguments=arguments)]


@pytest.mark.parametrize(
    ("check", "right", "wrong"),
    [
        ({"expected": "Paris"}, " **paris**.\n", "Not Paris"),
        ({"expected": 1100}, "1,100.0", "11000"),
        ({"expected": "1.2505E+03"}, "1250.5", "1.2505"),
        ({"expected": "007"}, "007", "7"),
        ({"expected": 0}, "0", "1"),
        ({"expected": {"a": 1, "b": [True]}}, '```json\n{"b": [true], "a": 1.0}\n```', '{"a": 1, "b": [1]}'),
        ({"contains": ["café", "TEA"]}, "Tea at the cafe\u0301", "Tea at home"),
        ({"regex": r"^\d{3}$"}, "123\n", "1234"),
        ({"schema": SCHEMA}, '{"n": 1}', '{"n": "1"}'),
        ({"response_format": FORMAT}, '{"n": 1}', "{}"),
        ({"tools": TOOLS, "expected_call": "add"}, add('{"n": 2}'), add("{}")),
        ({"tools": TOOLS, "expected_call": {"name": "add", "arguments": {"n": 1}}}, add('{"n": 1}'), add('{"n": 2}')),
        ({"tools": TOOLS, "expected_call": []}, "No need.", add('{"n": 1}')),
    ],
)
def test_each_check_tells_right_from_wrong(check, right, wrong):
    def judged(answer):
        sample = Sample(completion_s=1, **{"text" if isinstance(answer, str) else "calls": answer})
        return faults(UserTask(prompt="?", **check), sample)

    assert (judged(right), len(judged(wrong))) == ([], 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_task_file_reads_alike_however_it_is_saved(tmp_path, seed):
    dice = random.Random(seed)
    rows = [json.loads(line) for line in EXAMPLE.read_text("utf-8").splitlines()]
    name = dice.choice(["a.csv", "a.csv", "a.json", "a.jsonl", "a.txt"])
    text = io.StringIO()
    if name == "a.csv":
        columns = sorted({column for row in rows for column in row})
        writer = csv.writer(text, delimiter=dice.choice(",;\t"), lineterminator="\n")
        writer.writerows([*dice.choice([[], [["Our tasks"], []]]), [own.replace("_", " ").title() for own in columns]])
        for row in rows:
            cells = (row.get(column, "") for column in columns)
            writer.writerow(cell if isinstance(cell, str) else json.dumps(cell) for cell in cells)
    else:
        text.write(json.dumps(rows, indent=2) if name == "a.json" else "\n\n".join(map(json.dumps, rows)))
    encoding = dice.choice(["utf-8", "utf-8-sig", "utf-16"])
    (tmp_path / name).write_text(text.getvalue(), encoding, newline=dice.choice(["\n", "\r\n"]))
    for scored in (True, False):
        assert read_tasks(tmp_path / name, scored) == read_tasks(EXAMPLE, scored=True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"expected": "a"}, "has no prompt"),
        ({"prompt": "?"}, "has no check"),
        ({"prompt": "?", "regex": "(a"}, "has a broken regex"),
        ({"prompt": "?", "expectd": "a"}, "has the unknown column 'expectd'; did you mean expected?"),
        ({"prompt": "?", "schema": {"type": "word"}}, "has a broken schema"),
        ({"prompt": "?", "schema": {"$ref": "#/$defs/lost"}}, "has a broken schema"),
        ({"prompt": "?", "expected_call": "add"}, "expects a call of 'add', which is not among its tools"),
        ({"messages": [{"content": "?"}], "expected": "a"}, "has a message without a role"),
    ],
)
def test_a_bad_row_is_named_before_any_request(tmp_path, row, message):
    (file := tmp_path / "tasks.jsonl").write_text(f'{{"prompt": "?", "expected": "a"}}\n\n{json.dumps(row)}')
    with serving(echo) as server:
        outcome, result = measure(tmp_path, "eval", file, "--url", server.url)
    assert f"Line 3 of {file} {message}" in str(outcome.exception)
    assert (server.bodies, result) == ([], None)


def test_an_endpoint_that_dies_loses_none_of_the_others_results(tmp_path):
    def dying(body):
        return echo(body) if len(ill.bodies) <= 4 else [delta(content="half")]

    with serving(dying) as ill, serving(lambda body: saying("0") if "7" in str(body) else echo(body)) as well:
        endpoints = ["--url", ill.url, "--url", well.url, "--name", "ill", "--name", "well"]
        _, result = measure(tmp_path, "eval", write_tasks(tmp_path, 16), *endpoints, "--concurrency", 1)
    assert [(row["score"], row["count"]) for row in result["rows"]] == [(1, 4), (15 / 16, 16)]
    assert result["rows"][1]["interval"] == pytest.approx([0.717, 0.989], abs=1e-3)
    (missed,) = (item for item in result["items"] if item["score"] == 0)
    assert (missed["id"], missed["prompt"], missed["answers"], missed["reason"]) == ("t7", "7", ["0"], "expected '7'")
    rows = ranked(tmp_path, tmp_path / "eval.json")[1]
    assert [(row["model"], row["rank"], row["success"]) for row in rows] == [("well", "1", "1.0"), ("ill", "", "0.25")]


def test_an_interrupted_run_carries_on_where_it_stopped(tmp_path):
    stopped = threading.Event()

    def answer(body):
        if len(server.bodies) == 7:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            stopped.wait(60)
        return echo(body)

    with serving(answer) as server:
        arguments = [write_tasks(tmp_path, 10), "--url", server.url, "--concurrency", 1]
        assert measure(tmp_path, "eval", *arguments, overwrite=False)[0].exit_code == 130
        stopped.set()
        _, result = measure(tmp_path, "eval", *arguments, overwrite=False)
    assert [body["messages"][0]["content"] for body in server.bodies] == [*"0123456", *"6789"]
    assert (result["complete"], result["rows"][0]["score"], result["rows"][0]["count"]) == (True, 1, 10)


def test_bench_sends_each_prompt_as_written_and_judges_it_by_its_own_schema(tmp_path):
    replies = {"fits": ('{"n": 1}', "stop"), "unfit": ('{"points": []}', "stop"), "long": ('{"n": ', "length")}
    (file := tmp_path / "prompts.json").write_text(
        json.dumps([{"prompt": prompt, "response_format": FORMAT} for prompt in replies])
    )

    def answer(body):
        text, reason = replies.get(body["messages"][-1]["content"], (TEXT, "stop"))
        return [delta(content=text), ending(2, reason), DONE]

    with serving(answer) as server:
        _, result = measure(tmp_path, "bench", "--prompts", file, "--url", server.url, "--concurrency", 1)
    assert [body["messages"] for body in server.bodies[1:]] == [[{"role": "user", "content": own}] for own in replies]
    assert [request["failure"] for request in result["requests"]] == [
        None,
        "invalid: it does not fit the schema ('n' is a required property)",
        "cut: it was cut off by the token limit",
    ]


def test_bench_runs_every_workload_at_every_input_length(tmp_path):
    (file := tmp_path / "prompts.txt").write_text("Why?\n\nHow?\n")
    with serving(lambda _: saying(TEXT)) as server:
        workloads = ["--workload", "prose", "--workload", "json", "--prompts", file]
        sizes = ["--input-lengths", "200,1000", "--lengths", 40, "--concurrency", 1, "--requests", 1]
        _, result = measure(tmp_path, "bench", "--url", server.url, *workloads, *sizes)
    assert [row["workload"] for row in result["rows"][::2]] == ["prose", "json", "prompts.txt"]
    sent = [sum(len(message["content"].split()) for message in body["messages"]) for body in server.bodies[1:]]
    assert sent == [row["input_tokens"] for row in result["rows"]] == pytest.approx([200, 1000] * 3, abs=20)


def test_an_endpoint_that_wants_max_completion_tokens_gets_it(tmp_path):
    refusal = 400, {"error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'."}}, {}
    with serving(lambda body: refusal if "max_tokens" in body else echo(body)) as server:
        _, result = measure(tmp_path, "eval", write_tasks(tmp_path, 3), "--url", server.url, "--concurrency", 1)
    assert [body.get("max_completion_tokens") for body in server.bodies] == [None, 1024, 1024, 1024]
    assert (result["rows"][0]["score"], result["rows"][0]["success"]) == (1, 1)
