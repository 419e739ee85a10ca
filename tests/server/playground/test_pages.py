"""A page in an answer runs beside the conversation, where it can be fixed and changed, and can harm nothing."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.driving import Puppet, assert_accessible, inside_preview

BROKEN = "<!DOCTYPE html>\n<h1>One</h1>\n<script>\n  count += 1;\n</script>\n</html>"
MENDED = BROKEN.replace("count += 1", "let count = 1").replace("One", "Two")


def fenced(html):
    return f"```html\n{html}\n```"


@pytest.fixture
def puppet(page):
    return Puppet(page)


@pytest.fixture
def problems(page):
    return page.locator("#chat .problems li")


@pytest.fixture
def messages(page):
    return page.locator("#chat .messages li")


def test_ask_run_fix_change_step_and_download(page, puppet, problems):
    heading = inside_preview(page).locator("h1")
    puppet.answer("A counter", fenced(BROKEN))
    problem = "ReferenceError: count is not defined, at line 4: `count += 1;`"
    expect(problems).to_have_text([problem])
    expect(page.locator("#message")).to_be_focused()
    assert_accessible(page)

    page.get_by_role("button", name="Fix it").dblclick()
    puppet.finish(f"It was never declared:\n```js\ncount += 1;\n```\n{fenced(MENDED)}")
    expect(heading).to_have_text("Two")
    expect(problems).to_have_count(0)
    _, fix = puppet.requests
    task, old, complaint = (message["content"] for message in fix["messages"])
    assert (task, old, fix["prediction"]["content"]) == ("A counter", fenced(BROKEN), fenced(BROKEN))
    assert f"\n- {problem}\n" in complaint

    for reply, remark in ((fenced("<h1>Three</h1>"), "no whole page"), (fenced(MENDED), "left the page as it was")):
        page.get_by_label("A change to the page").fill("Say three")
        page.keyboard.press("Enter")
        puppet.finish(reply)
        expect(page.locator(".answer .remark").last).to_contain_text(remark)
    task, old, change = (message["content"] for message in puppet.requests[-1]["messages"])
    assert (task, old, change.splitlines()[0]) == ("A counter", fenced(MENDED), "Say three")

    expect(page.locator(".preview .stepper")).to_have_text("2 of 2")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("page-2.html", MENDED)
    page.get_by_role("button", name="Previous version").click()
    expect(heading).to_have_text("One")

    page.reload()
    expect(page.get_by_role("button", name="Run page")).to_have_count(2)
    expect(page.locator(".preview iframe")).to_have_count(0)


def test_a_model_that_checks_no_drafts_is_sent_no_prediction(page, server):
    [card] = server.client.get("/v1/models").json()["data"]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [card | {"decoding": "diffusion"}]}))
    page.reload()
    expect(page.locator("#how")).to_contain_text("starts from masks")
    puppet = Puppet(page)
    puppet.answer("A counter", fenced(BROKEN))
    page.get_by_role("button", name="Fix it").click()
    _, fix = puppet.requests
    assert "prediction" not in fix


def test_a_cut_off_page_runs_once_it_is_continued(page, puppet):
    whole = fenced(MENDED)
    answer = puppet.answer("A counter", whole[:45], reason="length")
    expect(answer.locator(".remark")).to_contain_text("The page is cut off.")
    expect(page.locator(".preview iframe")).to_have_count(0)
    page.get_by_role("button", name="Continue").click()
    puppet.finish(whole[45:])
    expect(inside_preview(page).locator("h1")).to_have_text("Two")


def test_a_page_is_blank_until_it_draws(page, puppet, problems):
    script = (
        'const pen = board.getContext("2d"); pen.fillRect(0, 0, 300, 150); onclick = () => pen.clearRect(9, 9, 1, 1)'
    )
    puppet.answer(
        "Draw", fenced(f'<div><canvas id="board" style="border: solid"></canvas></div><script>{script}</script>')
    )
    expect(problems).to_have_text(["The page stays blank."])
    inside_preview(page).locator("canvas").click()
    expect(problems).to_have_count(0)


def test_links_dialogs_and_storage_work_as_a_page_expects(page, puppet, problems, messages):
    html = """<a href="#" onclick="alert('one'); alert('<b>two</b>')">Top</a> <a href="#end">End</a> <p id="end"></p>
<button onclick="end.textContent = [confirm('Sure?'), prompt('Name?')]">Ask</button>
<button onclick="localStorage.best = '</script>'; localStorage.setItem(1, 2); location.reload()">Again</button>
<output></output><script>
const seen = [localStorage.length, localStorage.best, localStorage.getItem("1"), Object.keys(localStorage).sort()];
document.querySelector("output").textContent = JSON.stringify(seen);
</script>"""
    puppet.answer("Things", fenced(html))
    inside = inside_preview(page)
    inside.get_by_text("Top").click()
    inside.get_by_text("End").click()
    expect(inside.locator(":target")).to_have_id("end")
    expect(messages).to_have_text(["one", "<b>two</b>"])

    page.on("dialog", lambda dialog: dialog.accept("Ada"))
    inside.get_by_text("Ask").click()
    expect(inside.locator("#end")).to_have_text("true,Ada")
    inside.get_by_text("Again").click()
    expect(inside.locator("output")).to_have_text('[2,"</script>","2",["1","best"]]')
    expect(problems).to_have_count(0)


def test_what_a_page_says_as_it_reloads_is_heard(page, puppet, messages):
    html = """<button onclick="location.reload()">Again</button><output></output><script>
onpagehide = () => { if (!localStorage.best) { localStorage.best = 7; alert("Saved"); } };
document.querySelector("output").textContent = localStorage.best ?? "none";
</script>"""
    puppet.answer("A game", fenced(html))
    inside = inside_preview(page)
    inside.get_by_text("Again").click()
    expect(inside.locator("output")).to_have_text("7")
    expect(messages).to_have_text(["Saved"])


def test_a_flood_of_errors_is_cut_and_stays_text(page, puppet, problems):
    script = 'let n = 0; setInterval(() => { throw new Error(`<img src=x> ${n++} ` + "x".repeat(9999)); })'
    puppet.answer("Flood", fenced(f"Hi<script>{script}</script>"))
    expect(problems).to_have_count(20)
    assert {len(text) for text in problems.all_text_contents()} == {300}
    expect(problems.first).to_contain_text("<img src=x> 0")
    page.get_by_role("button", name="Stop page").click()
    expect(page.locator(".preview iframe")).to_have_count(0)
    page.get_by_role("button", name="Fix it").click()
    assert puppet.requests[-1]["messages"][-1]["content"].count("<img") == 3


def test_a_page_that_never_yields_is_stopped_and_the_next_one_runs(page, puppet, problems):
    page.on("dialog", lambda dialog: dialog.dismiss())
    cases = {
        "while (true) alert('Hi')": "dialogs without end",
        "while (!confirm('Sure?'));": "dialogs without end",
        "for (;;) try { while (true) {} } catch {}": "The page hangs, at line 2",
    }
    for script, problem in cases.items():
        puppet.answer("Hang", fenced(f"Hi<script>\n{script}</script>"))
        expect(problems.first).to_contain_text(problem)
        expect(page.locator(".preview iframe")).to_have_count(0)
    puppet.answer("Well", fenced(MENDED))
    expect(inside_preview(page).locator("h1")).to_have_text("Two")


def test_a_hang_outside_any_loop_is_stopped_too(page, puppet, problems):
    puppet.answer("Hang", fenced('Hi<script>setTimeout(() => eval("for (;;);"), 50)</script>'))
    expect(problems).to_have_text(["The page hangs."])
    puppet.answer("Well", fenced(MENDED))
    expect(inside_preview(page).locator("h1")).to_have_text("Two")


def test_guarding_a_loop_changes_nothing_that_it_does(page, puppet, problems):
    script = """let out = "", i = 0;
if (false) while (true) out += "x"; else out += "a";
while (i < 2) i++ // no semicolon
do out += i; while (--i)
outer: for (const n of [1, 2]) for (const key in {k: 1}) { if (n > 1) continue outer; out += key }
for (; i < 3; i++);
document.querySelector("h1").textContent = out + i + " while (true) {}";"""
    puppet.answer("Loops", fenced(f"<h1></h1><p>for (;;) {{}}</p><script>{script}</script>"))
    expect(inside_preview(page).locator("body")).to_have_text(
        re.compile(r"^a21k3 while \(true\) \{\}\s+for \(;;\) \{\}$"), use_inner_text=True
    )
    expect(problems).to_have_count(0)
