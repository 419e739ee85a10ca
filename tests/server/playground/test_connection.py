"""The key, and a server that goes away or changes."""

from playwright.sync_api import expect

from tests.support.driving import Puppet, ask, assert_accessible, dictate
from tests.support.servers import UNMASK, serving
from unmask.frontend.runtime import Options
from unmask.library import install


def test_a_wrong_key_and_a_server_that_goes_away(visit, model_folder):
    def enter(key):
        page.locator("#key").fill(key)
        page.locator("#key").press("Enter")

    with serving(*UNMASK, "--model", str(model_folder), "--backend", "native", "--api-key", "sesame") as server:
        page = visit(server)
        expect(page.locator("#connection p")).to_have_text("This server needs its API key.")
        enter("wrong")
        expect(page.locator("#connection p")).to_have_text("That API key is wrong.")
        ask(page, "Mine")
        expect(page.locator("#chat-notice")).to_contain_text("enter it at the top of the page")
        expect(page.locator("#message")).to_have_value("Mine")
        enter("sesame")
        expect(page.locator("#connection")).to_be_hidden()
        expect(page.locator("#chat-notice")).to_be_hidden()
        dictate(page, "Hello")
        answer = ask(page)
    answer.get_by_role("button", name="Retry").click()
    expect(page.locator("#chat-notice")).to_contain_text("not answering")
    expect(answer.locator(".prose")).to_have_text("Hello")
    ask(page, "Still mine")
    expect(page.locator("#message")).to_have_value("Still mine")


def test_a_restart_with_another_model_is_noticed(page, server):
    [card] = server.client.get("/v1/models").json()["data"]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [card | {"id": "someone/earlier"}]}))
    page.reload()
    expect(page.locator("#model")).to_have_text("earlier")
    page.unroute("**/v1/models")
    dictate(page, "Hello")
    expect(ask(page).locator(".prose")).to_have_text("Hello")
    expect(page.locator("#news")).to_contain_text("now runs tiny, in place of earlier")
    expect(page.locator("#model")).to_have_text("tiny")


def test_one_of_several_models_is_picked_kept_and_named_in_requests(page, server):
    picker = page.get_by_label("Model", exact=True)
    expect(picker).to_be_disabled()
    [card] = server.client.get("/v1/models").json()["data"]
    other = card | {"id": "someone/other", "input_modalities": ["text", "image"]}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [card, other]}))
    page.reload()
    picker.select_option(label="other")
    expect(page.locator("#add-image")).to_be_visible()
    expect(page.locator("#news")).to_be_hidden()
    page.reload()
    expect(picker).to_have_value("someone/other")
    assert_accessible(page)
    puppet = Puppet(page)
    puppet.answer("Hi", "Hello")
    assert puppet.requests[0]["model"] == "someone/other"


def test_the_picker_offers_the_library_and_follows_a_new_default(visit, model_folder, model_copy, empty_library):
    with serving(*UNMASK, str(model_folder), "--backend", "native", "--threads", "1") as server:
        page = visit(server)
        install.pull(str(model_copy), Options(backend="native", threads=1))
        page.evaluate("dispatchEvent(new Event('focus'))")
        picker = page.get_by_label("Model", exact=True)
        picker.select_option(label="copy")
        dictate(page, "Hello")
        expect(ask(page).locator(".prose")).to_have_text("Hello")
        assert [model["name"] for model in server.client.get("/api/ps").json()["models"]] == ["tiny", "copy"]

        cards = server.client.get("/v1/models").json()["data"]
        page.route("**/v1/models", lambda route: route.fulfill(json={"data": [cards[0] | {"id": "new"}, *cards]}))
        page.reload()
        expect(picker).to_have_value("new")
