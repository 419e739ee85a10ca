"""`unmask build` against a scripted server, with a real browser."""

import re
from pathlib import Path

import pytest

import unmask
from tests.support import endpoints
from unmask.building import problems
from unmask.building.checks import problems_of
from unmask.building.output import PageFile
from unmask.errors import UnmaskError
from unmask.measure.browser import find_chromium
from unmask.measure.quality import visit

DOCTYPE = "<!DOCTYPE html>"
GOOD = f"""{DOCTYPE}
<html>
<body>
  <button onclick="add()">Add</button>
  <p id="count">0</p>
  <script>
    let count = 0;

    function add() {{
      count += 1;
      document.getElementById("count").textContent = count;
    }}
  </script>
</body>
</html>
"""
BAD = GOOD.replace("count += 1", "cuont += 1")
BROKEN = GOOD.replace("count += 1", "count += )")
PATCH = """A name is misspelt.
```js
function add() {
  count += 1;
  document.getElementById("count").textContent = count;
}"""


def stopped(page):
    """As far as a server sends it."""
    return page.partition("</html>")[0]


def written(page):
    return stopped(page).removeprefix(DOCTYPE)


def rewritten(page):
    return f"It was `<html>`'s fault.\n```html\n{stopped(page)}"


def build(out, *answers, options=()):
    """Each answer is a text, or the chunks or the status to send."""
    script = iter(answers)

    def answer(_):
        reply = next(script)
        return endpoints.saying(reply) if isinstance(reply, str) else reply

    with endpoints.serving(answer) as server:
        return endpoints.invoke("build", "A counter", "--out", out, "--url", server.url, *options), server.bodies


@pytest.fixture
def out(tmp_path):
    return tmp_path / "page.html"


@pytest.fixture
def known_pages(monkeypatch):
    """Spares a browser's start for each version."""
    verdicts = {
        GOOD: [],
        BAD: [problems.Problem("ReferenceError: cuont is not defined", line=10)],
        BROKEN: [problems.Problem("SyntaxError", problems.Harm.DEAD, 10)],
    }
    monkeypatch.setattr("unmask.building.checks.problems_of", lambda _, page: verdicts[page])


def test_an_error_goes_to_the_model_and_its_patch_into_the_page(out):
    result, (_, repair) = build(out, written(BAD), PATCH)
    assert (result.exit_code, out.read_text()) == (0, GOOD)
    _, page, report = (message["content"] for message in repair["messages"])
    assert page == f"```html\n{BAD}```"
    assert "- ReferenceError: cuont is not defined, at line 10: `cuont += 1;`\n" in report


def test_an_unclear_patch_gives_way_to_a_predicted_rewrite(out, known_pages):
    result, bodies = build(out, written(BAD), "Try:\n```js\nwindow.x = 1;", rewritten(GOOD))
    assert (result.exit_code, out.read_text(), bodies[2]["prediction"]) == (0, GOOD, f"```html\n{BAD}```")


def test_rounds_are_bounded_and_a_worse_version_is_not_kept(out, known_pages):
    result, bodies = build(out, written(BAD), "No idea.", rewritten(BROKEN), rewritten(BROKEN))
    assert (result.exit_code, out.read_text(), len(bodies)) == (3, BAD, 4)
    assert "that of round 1" in result.stderr


def test_a_page_that_the_model_cannot_repair_is_written_anew(out, known_pages):
    result, bodies = build(out, written(BAD), "No idea.", rewritten(BAD), written(GOOD))
    assert (result.exit_code, out.read_text()) == (0, GOOD)
    assert bodies[3]["messages"][0] != bodies[0]["messages"][0]


def test_a_missing_element_is_named():
    null = [problems.Problem("TypeError", line=11)]
    assert problems.described(null, GOOD)[0].endswith("count;`")
    assert problems.described(null, GOOD.replace('id="count"', 'class="count"'))[0].endswith("has the id count.")


def test_a_page_that_is_cut_off_is_continued(out, known_pages):
    start, middle, end = written(GOOD).partition("let cou")
    cut = [endpoints.delta(content=start + middle), endpoints.ending(9, "length"), endpoints.DONE]
    result, bodies = build(out, cut, end)
    assert (result.exit_code, out.read_text()) == (0, GOOD)
    assert bodies[1]["messages"][-1]["content"].endswith("let cou")


def test_a_server_that_fails_leaves_the_best_version(out, known_pages):
    result, _ = build(out, written(BAD), (500, {"error": {"message": "gone"}}, {}))
    assert (type(result.exception), out.read_text()) == (UnmaskError, BAD)
    assert "holds the best version so far" in result.stderr


def test_ctrl_c_leaves_the_best_version(out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("unmask.building.checks.problems_of", interrupt)
    result, _ = build(out, written(BAD))
    assert (result.exit_code, out.read_text()) == (130, BAD)


def test_a_file_is_replaced_only_on_request(out, known_pages):
    out.write_text("mine")
    result, bodies = build(out, written(GOOD))
    assert ("--overwrite" in str(result.exception), out.read_text(), bodies) == (True, "mine", [])
    build(out, written(GOOD), options=["--overwrite"])
    assert out.read_text() == GOOD


def test_what_someone_else_writes_meanwhile_stays(out):
    file = PageFile(out, overwrite=False)
    file.write("first")
    file.write("second")
    out.write_text("edited by hand")
    file.write("third")
    assert {path.name: path.read_text() for path in out.parent.iterdir()} == {
        "page.html": "edited by hand",
        "page-2.html": "third",
    }


def test_a_place_that_cannot_hold_a_page_is_refused_at_once(out):
    out.write_text("")
    for path, words in [(out.parent, "not an ordinary file"), (out / "page.html", "Cannot write in")]:
        with pytest.raises(UnmaskError, match=words):
            PageFile(path, overwrite=True)


def test_a_model_loaded_here_writes_the_page(out, model_folder):
    options = ["--model", model_folder, "--threads", 1, "--max-tokens", 4, "--rounds", 2, "--temperature", 0]
    result = endpoints.invoke("build", "A counter", "--out", out, *options)
    assert (result.exit_code, out.read_text().startswith(DOCTYPE)) == (3, True)


@pytest.mark.parametrize(
    ("page", "found"),
    [
        ("<p>Only text</p><a href='https://page.invalid/other'>and a link</a>", []),
        (BROKEN, ["SyntaxError: Unexpected token ')', at line 10: `count += );`", "ReferenceError: add is not"]),
        (
            "<p>Hi</p><script>\nsetTimeout(() => tick(), 900)</script>",
            ["ReferenceError: tick is not defined, at line 2"],
        ),
        ("<script>let drawn = false</script>", ["The page stays blank."]),
        ("<h1>Game</h1><canvas></canvas>", ["Nothing is drawn on the canvas."]),
        (GOOD.replace(' onclick="add()"', ""), ["No button does anything."]),
        ("<div style='cursor: pointer'>Add</div>", ["No button does anything."]),
        ("<input id=a hidden><button onclick='a.value = 1'>Add</button>", ["No button does anything."]),
        ("<form><input name=a><button>Add</button></form>", ["A button submits its form"]),
        ("<p>Hi</p><script src='library.js'></script>", ["library.js was not loaded"]),
    ],
    ids=["fine", "syntax", "timer", "blank", "canvas", "idle", "no script", "unseen", "form", "other file"],
)
def test_what_the_checks_find(page, found):
    said = problems.described(problems_of(find_chromium(), page), page)
    assert len(said) == len(found), said
    assert all(map(str.startswith, said, found)), said


@pytest.mark.parametrize("script", ["for (;;);", "for (;;) alert(1)", "for (;;) reportError(Math.random())"])
def test_a_page_without_end_is_stopped(script, monkeypatch):
    monkeypatch.setattr(visit, "LIMIT_S", 2)
    found = problems_of(find_chromium(), f"<script>{script}</script>")
    assert (found[0], len(found) < 30) == (problems.HANGS, True)


def test_errors_are_few_short_and_mere_text(out, monkeypatch):
    flood = [problems.Problem(f"\x1b]0;[red]\n\ud800{number}" + "x" * 10_000) for number in range(20)]
    monkeypatch.setattr("unmask.building.checks.problems_of", lambda *_: flood)
    result, (_, repair, _) = build(out, written(GOOD), "No idea.", written(GOOD), options=["--rounds", 2])
    listed = repair["messages"][2]["content"].split("\n")[1:-1]
    assert [len(line) for line in listed] == [len("- ") + problems.MAX_LENGTH] * problems.MAX_LISTED
    assert ("\x1b" in result.stderr, "[red]" in result.stderr) == (False, True)


def test_the_playground_reports_problems_in_the_same_words(out, known_pages):
    _, bodies = build(out, written(BAD), "No idea.", rewritten(GOOD))
    heading, *_, closing = bodies[2]["messages"][2]["content"].split("\n")
    script = Path(unmask.__file__).parent.joinpath("server/playground/static/lib/pages.js").read_text("utf-8")
    script = re.sub(r'" \+\s+"', "", script)
    assert (heading in script, closing in script) == (True, True)
