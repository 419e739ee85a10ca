"""Race, Code and Canvas."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.driving import amend, assert_accessible
from tests.support.servers import UNMASK, serving

SOURCE = "def add(a, b):\n    return a - b\n\nprint(add(1, 2))\n"


@pytest.fixture(scope="module")
def any_order():
    with serving(*UNMASK, "--model", str(Path(__file__).parents[2] / "goldens" / "llada"), "--threads", "1") as server:
        yield server


def test_a_race_is_fair_and_its_verdict_follows_from_its_clocks(visit, server):
    page, order = visit(server, "race"), []
    sent = amend(page, ignore_eos=True)
    page.on("request", lambda _: order.append("asked"))
    page.on("response", lambda _: order.append("answered"))
    page.locator("#race .starters button").first.click()
    expect(page.locator("#race-details")).to_contain_text("The texts are identical.")
    assert order == ["asked", "answered"] * 2
    assert [(body["decoding"], body["cache_prompt"]) for body in sent] == [("verified", False), ("plain", False)]

    expect(page.locator(".lane.finished")).to_have_count(2)
    fast, slow = (float(text.split()[0]) for text in page.locator(".lane li", has_text="tokens/s").all_inner_texts())
    assert float(re.match(r"[\d.]+", page.locator("#ratio").inner_text())[0]) == pytest.approx(fast / slow, abs=0.08)
    expect(page.locator("#race-details")).to_contain_text("against 255.")
    page.locator("#race .player input").press("Home")
    expect(page.locator("#race .badge")).to_contain_text("Replay")
    expect(page.locator(".lane .prose")).to_have_text(["", ""])
    assert_accessible(page)


def test_a_race_says_when_the_texts_differ(visit, server):
    page = visit(server, "race")

    def answer_with_the_decoding(route):
        body = route.request.post_data_json
        route.continue_(post_data=body | {"structured_outputs": {"choice": [body["decoding"]]}})

    page.route("**/completions", answer_with_the_decoding)
    page.locator("#race .starters button").first.click()
    expect(page.locator("#race-details")).to_contain_text("The texts differ")


def test_a_completion_is_cancelled_by_typing_and_accepted_by_tab(visit, server):
    page, held = visit(server, "code"), []
    page.route("**/fim/completions", lambda route: held.append(route))
    source = page.locator("#source")
    source.fill("x = \nprint(x)")
    source.press("Control+Home")
    source.press("End")
    with page.expect_request("**/fim/completions"):
        source.press("a")
    with page.expect_event("requestfailed"), page.expect_response("**/fim/completions") as response:
        source.press("b")
        page.unroute_all(behavior="ignoreErrors")
        sent = amend(page, max_tokens=6, logit_bias={"70": 100})
    middle = response.value.json()["choices"][0]["text"]
    assert (sent[0]["prompt"], sent[0]["suffix"]) == ("x = ab", "\nprint(x)")
    expect(page.locator(".ghost")).to_have_text(middle)
    expect(source).to_have_value("x = ab\nprint(x)")
    source.press("Tab")
    expect(source).to_have_value(f"x = ab{middle}\nprint(x)")
    source.press("Tab")
    expect(source).not_to_be_focused()


def test_a_change_is_a_diff_until_it_is_applied_and_can_be_undone(visit, server):
    page = visit(server, "code")
    source = page.locator("#source")
    source.fill(SOURCE)
    source.evaluate("field => field.setSelectionRange(4, 24)")
    page.locator("#instruction").fill("Make it add.")
    sent = amend(page, max_tokens=8)
    page.locator("#instruction").press("Enter")
    expect(page.locator("#review h3")).to_have_text(re.compile("cut short|change nothing|added"))  # of the real route
    assert sent[-1]["instruction"] == "Make it add."
    assert "<|code_to_edit|>\ndef add(a, b):\n    return a - b\n<|/code_to_edit|>" in sent[-1]["messages"][0]["content"]

    def mend(route):  # which is beyond a tiny model
        reply = route.fetch(post_data=route.request.post_data_json | {"max_tokens": 8}).json()
        content = "```\ndef add(a, b):\n    return a + b\n```"
        route.fulfill(json=reply | {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]})

    page.route("**/edit/completions", mend)
    page.locator("#instruction").press("Enter")
    expect(page.locator(".diff :is(del, ins)")).to_have_text(["return a - b", "return a + b"])
    expect(source).to_have_value(SOURCE)
    assert_accessible(page)
    page.keyboard.press("Enter")
    expect(source).to_have_value(SOURCE.replace("-", "+"))

    page.unroute("**/edit/completions")
    with page.expect_response("**/edit/completions") as response:
        page.locator("#next-edit").click()
    assert response.value.ok
    assert "+    return a + b" in sent[-1]["messages"][0]["content"].partition("<|edit_diff_history|>")[2]
    source.press("ControlOrMeta+z")
    expect(source).to_have_value(SOURCE)


def test_the_canvas_names_a_model_that_can_fill_it(visit, server):
    page = visit(server, "canvas")
    expect(page.locator("#canvas .instead")).to_contain_text("unmask serve --model smol-diffusion")
    expect(page.locator("#canvas form")).to_be_hidden()


def test_the_canvas_fills_its_blanks(visit, any_order):
    page = visit(any_order, "canvas")
    page.locator("#canvas-text").fill(text := "One ___ two " * 8)
    page.locator("#add-blank").click()
    page.get_by_label("Block length").fill("4")
    page.get_by_label("Longest blank").fill("12")  # enough passes that the server cannot send them as one frame
    page.get_by_label("Threshold").fill("1")
    with page.expect_request("**/v1/fill") as request:
        page.locator("#canvas-text").press("Enter")
    body = request.value.post_data_json
    assert (body["text"], body["diffusion"]) == (f"{text}___", {"block_length": 4, "threshold": 1})
    expect(page.locator("#canvas .player")).to_be_visible()
    whole = any_order.client.post("/v1/fill", json=body | {"stream": False, "diffusing": False}).json()
    assert page.locator("#sheet").text_content() == whole["choices"][0]["text"]
    page.locator("#canvas .player input").press("Home")
    expect(page.locator("#sheet .masked").first).to_be_visible()
    assert_accessible(page)

    page.locator("#canvas-text").fill("No gap here")
    page.locator("#canvas-text").press("Enter")
    expect(page.locator("#canvas .notice")).to_contain_text("blank")


def test_a_diffusion_model_races_against_one_place_a_pass(visit, any_order):
    page = visit(any_order, "race")
    sent = amend(page, max_tokens=16)
    page.locator("#race-prompt").fill("Hi")
    page.locator("#race-prompt").press("Enter")
    expect(page.locator("#ratio")).to_contain_text("the speed")
    assert [body["diffusion"] for body in sent] == [{"threshold": 0.9}, {"threshold": 1}]
