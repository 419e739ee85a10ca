"""Race and Canvas."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.driving import Puppet, amend, assert_accessible
from tests.support.servers import UNMASK, serving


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
    ratio = re.search(r"[\d.]+", page.locator("#ratio").inner_text().replace("A tie", "1"))[0]
    assert float(ratio) == pytest.approx(max(fast / slow, slow / fast), abs=0.08)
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


def test_a_starter_during_a_race_starts_afresh_and_the_winner_is_named(visit, server):
    page = visit(server, "race")
    puppet = Puppet(page)
    page.locator("#race-prompt").fill("Mine")
    page.get_by_role("button", name="Race", exact=True).dblclick()
    assert puppet.hung_up == [False]
    page.get_by_role("button", name="Prose").click()
    assert puppet.hung_up == [True, False]
    for tokens in (1, 100_000):  # so the second lane is the faster
        expect(page.locator("#race form")).to_contain_class("running")
        puppet.send({"usage": {"completion_tokens": tokens}, "timings": {"forward_passes": 1}}, "New")
        puppet.finish()
    expect(page.locator("#ratio")).to_contain_text("One token at a time wins")
    asked = [request["messages"][0]["content"] for request in puppet.requests]
    assert asked == ["Mine", *[page.locator("#race-prompt").input_value()] * 2]


def test_a_starter_sets_the_users_text_aside(visit, any_order):
    page = visit(any_order, "canvas")
    text = page.locator("#canvas-text")
    text.fill("My own ___.")
    for starter in page.locator("#canvas .starters button").all():
        starter.click()
    expect(text).not_to_have_value("My own ___.")
    page.reload()
    page.get_by_role("button", name="Your text").click()
    expect(text).to_have_value("My own ___.")
    expect(page.get_by_role("button", name="Your text")).to_have_count(0)


def test_the_canvas_names_a_model_that_can_fill_it(visit, server):
    page = visit(server, "canvas")
    expect(page.locator("#canvas .instead")).to_contain_text("unmask pull smol-diffusion")
    expect(page.locator("#canvas form")).to_be_hidden()


def test_the_canvas_fills_its_blanks(visit, any_order):
    page = visit(any_order, "canvas")
    page.locator("#canvas-text").fill(text := "One ___ two " * 8)
    page.locator("#add-blank").click()
    page.get_by_label("Places at once").fill("4")
    page.get_by_label("Longest blank").fill("12")  # enough passes that the server cannot send them as one frame
    page.get_by_label("Sure enough").fill("1")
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
    expect(page.locator("#ratio")).to_have_text(re.compile("wins|A tie"))
    assert [body["diffusion"] for body in sent] == [{"threshold": 0.9}, {"threshold": 1}]
