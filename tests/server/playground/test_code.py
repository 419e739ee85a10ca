"""The Code tab."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.driving import amend, assert_accessible, code_in, editor_of, inside_preview, paste

SOURCE = "def add(a, b):\n    return a - b\n\nprint(add(1, 2))\n"


@pytest.fixture
def page(visit, server):
    page = visit(server, "code")
    complete_with(page, "")
    return page


def complete_with(page, text):
    page.route("**/fim/completions", lambda route: route.fulfill(json={"choices": [{"text": text}]}))


def edit_reply(region):
    choice = {"message": {"content": f"```\n{region}\n```"}, "finish_reason": "stop"}
    return {"choices": [choice], "timings": {"forward_passes": 1}}


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_completion_is_cancelled_by_typing_and_accepted_by_tab(page):
    paste(page, "x = \nprint(x)")
    press(page, "ControlOrMeta+Home", "End")
    page.route("**/fim/completions", lambda _: None)
    with page.expect_request("**/fim/completions"):
        press(page, "a")
    with page.expect_event("requestfailed"), page.expect_response("**/fim/completions") as response:
        press(page, "b")
        page.unroute_all(behavior="ignoreErrors")
        sent = amend(page, max_tokens=6, logit_bias={"70": 100})
    middle = response.value.json()["choices"][0]["text"]
    assert (sent[0]["prompt"], sent[0]["suffix"]) == ("x = ab", "\nprint(x)")
    expect(page.locator(".ghost")).to_have_text(middle)
    press(page, "Tab", "Tab")
    expect(editor_of(page)).not_to_be_focused()
    assert code_in(page) == f"x = ab{middle}\nprint(x)"


def test_in_a_file_of_500_lines_nothing_unseen_is_inserted_and_clicks_land(page):
    lines = [f"line_{number} = {number}" for number in range(1, 501)]
    paste(page, "\n".join(lines))
    expect(page.locator(".cm-line", has_text="line_500")).to_be_in_viewport()
    complete_with(page, " + 1\nsecond\nthird")
    ghost = page.locator(".ghost")
    press(page, *["ArrowUp"] * 20, "End", "Control+Space")
    expect(ghost).to_be_in_viewport()
    page.locator(".cm-scroller").evaluate("scroller => scroller.scrollTo(0, 0)")
    expect(page.locator(".cm-line", has_text="line_1 =")).to_be_in_viewport()
    press(page, "Tab")
    expect(ghost).to_be_in_viewport()

    below = page.locator(".cm-line", has_text="line_481")
    below.hover()
    box = below.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2 + 1, box["y"] + box["height"] / 2)  # no hand is quite still
    page.mouse.up()
    expect(ghost).to_have_count(0)
    page.keyboard.type("!")
    lines[480] += "!"
    assert code_in(page) == "\n".join(lines)
    page.reload()
    expect(editor_of(page)).to_contain_text("line_1 =")
    assert code_in(page) == "\n".join(lines)


def test_a_change_is_a_diff_until_it_is_applied_and_can_be_undone(page):
    paste(page, SOURCE)
    press(page, "ControlOrMeta+Home", "ArrowRight", "Shift+ArrowDown")
    instruction = page.locator("#instruction")
    instruction.fill("Make it add.")
    expect(page.locator("#scope")).to_have_text("the 2 selected lines")
    expect(page.locator(".cm-selectionBackground").first).to_be_visible()
    sent = amend(page, max_tokens=8)
    instruction.press("Enter")
    expect(page.locator("#review h3")).to_have_text(re.compile("cut short|change nothing|added"))  # of the real route
    assert sent[-1]["instruction"] == "Make it add."
    assert "<|code_to_edit|>\ndef add(a, b):\n    return a - b\n<|/code_to_edit|>" in sent[-1]["messages"][0]["content"]

    held = []  # mending it is beyond a tiny model
    page.route("**/edit/completions", lambda route: held.append(route))
    with page.expect_request("**/edit/completions"):
        page.get_by_role("button", name="Change this").dblclick()
    instruction.press("End")
    held[0].fulfill(json=edit_reply("def add(a, b):\n    return a + b"))
    expect(page.locator(".diff :is(del, ins)")).to_have_text(["return a - b", "return a + b"])
    page.keyboard.type(" Now")
    expect(instruction).to_have_value("Make it add. Now")
    assert code_in(page) == SOURCE
    assert_accessible(page)
    page.locator("#apply").click()
    assert code_in(page) == SOURCE.replace("-", "+")
    press(page, "ControlOrMeta+z")
    assert code_in(page) == SOURCE


def test_a_next_edit_is_guessed_from_a_rename_and_not_from_the_paste_before_it(page):
    paste(page, "total = 0\nprint(total)\n")
    press(page, "ControlOrMeta+Home", *["ArrowRight"] * 5, *["Backspace"] * 5)
    page.keyboard.type("amount")
    sent = amend(page, max_tokens=8)
    with page.expect_response("**/edit/completions") as response:
        page.locator("#next-edit").click()
    assert response.value.ok
    history = sent[-1]["messages"][0]["content"].split("edit_diff_history|>")[1]
    assert history == "\n--- main.py\n+++ main.py\n@@ -1,1 +1,1 @@\n-total = 0\n+amount = 0\n<|/"


def test_a_starter_opens_a_file_of_its_own(page):
    paste(page, "mine = 1")
    page.get_by_role("button", name="Complete a function").click()
    expect(editor_of(page)).to_contain_text("is_palindrome")
    page.keyboard.type("pass")
    page.reload()
    expect(editor_of(page)).to_contain_text("pass")
    page.get_by_label("File", exact=True).select_option(label="mine = 1")
    expect(editor_of(page)).to_have_text("mine = 1")


def test_pasted_html_runs_and_is_fixed_through_a_diff(page):
    broken = "<h1>Hi</h1>\n<script>oops()</script>"
    paste(page, broken)
    expect(page.locator("#language")).to_have_value("html")
    page.locator("#run-page").click()
    page.route("**/edit/completions", lambda route: route.fulfill(json=edit_reply("<h1>Mended</h1>")))
    with page.expect_request("**/edit/completions") as request:
        page.get_by_role("button", name="Fix it").click()
    assert "oops is not defined, at line 2" in request.value.post_data_json["instruction"]
    page.locator("#apply").click()
    expect(inside_preview(page).locator("h1")).to_have_text("Mended")
    expect(page.locator("#code .problems")).to_be_hidden()
