"""No work is lost: by a reload, a second tab, a retry, or an upgrade."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.support.driving import Puppet, code_in, editor_of, paste, send

# All that a browser held after a visit to the playground of storage version 1.
VERSION_1 = json.loads((Path(__file__).parent / "storage-1.json").read_text(encoding="utf-8"))
STORE_VERSION_1 = """stored => new Promise(resolve => {
    Object.assign(localStorage, stored.localStorage);
    const request = indexedDB.open("unmask", 1);
    request.onupgradeneeded = () => {
        const store = request.result.createObjectStore("conversations", {keyPath: "id"});
        stored.conversations.forEach(conversation => store.put(conversation));
    };
    request.onsuccess = () => resolve(void (window.database = request.result));
})"""
RECORDINGS = """async () => {
    const {answers, byCreation} = await import("./playground/lib/database.js");
    return answers.all().sort(byCreation).map(answer => answer.recording);
}"""


def texts(page):
    return page.locator("#turns :is(.question, .prose)")


def test_what_version_1_stored_opens_whole(context, visit, server):
    old = context.new_page()
    old.goto(f"{server.client.base_url}/playground/icon.svg")
    old.evaluate(STORE_VERSION_1, VERSION_1)
    page = visit(server)
    expect(page.locator("#storage-trouble")).to_contain_text("open in another tab")
    old.close()
    expect(page.locator("#storage-trouble")).to_be_hidden()

    for _ in ("upgraded", "reloaded"):
        expect(page.locator("#history li > :first-child")).to_have_text(["A page", "Capital of Peru?"])
        stored = [turn["recording"] for conversation in VERSION_1["conversations"] for turn in conversation["turns"]]
        assert page.evaluate(RECORDINGS) == stored
        page.get_by_role("button", name="Capital of Peru?", exact=True).click()
        expect(texts(page)).to_have_text(["Capital of Peru?", "Lima.", "And Ecuador?", "Quito."])
        page.reload()
    for field, text in {"message": "Not sent yet", "system": "Be brief.", "canvas-text": "My own ___."}.items():
        expect(page.locator(f"#{field}")).to_have_value(text)
    page.locator("#code-tab").click()
    expect(page.locator("#language")).to_have_value("javascript")
    assert code_in(page) == "const café = 1;\n\tlet b;\n"


def test_two_tabs_share_a_conversation_and_its_deletion(visit, server):
    one = visit(server)
    two = visit(server)
    first, second = Puppet(one), Puppet(two)
    first.answer("Start", "Begun")
    two.get_by_role("button", name="Start", exact=True).click()
    send(one, "From one")
    send(two, "From two")
    second.finish("To two")
    first.finish("To one")
    expected = ["Start", "Begun", "From one", "To one", "From two", "To two"]
    for page in (one, two):
        expect(texts(page)).to_have_text(expected)
        page.locator("#message").fill(f"Unsent in {page is one}")
    one.reload()
    expect(texts(one)).to_have_text(expected)
    expect(one.locator("#message")).to_have_value("Unsent in True")

    send(two, "Too late")
    second.say("Half")
    one.on("dialog", lambda dialog: dialog.accept())
    one.get_by_role("button", name="Delete Start").click()
    expect(two.locator("#welcome")).to_be_visible()
    assert second.hung_up[-1]
    second.answer("Afresh", "Yes")
    two.reload()
    expect(two.locator("#history li > :first-child")).to_have_text(["Afresh"])
    assert len(two.evaluate(RECORDINGS)) == 1


def test_two_tabs_keep_each_others_code(visit, server):
    one = visit(server, "code")
    two = visit(server, "code")
    paste(one, "one = 1")
    paste(two, "two = 2")
    one.reload()
    expect(editor_of(one)).to_have_text("one = 1")

    two.get_by_label("File", exact=True).select_option(label="one = 1")
    for page, letter in ((one, "a"), (two, "b"), (one, "c")):
        editor_of(page).press("End")
        page.keyboard.type(letter)
        expect(editor_of(one if page is two else two)).to_contain_text(letter)
    two.reload()
    expect(two.locator("#files option")).to_have_text(["one = 1abc", "two = 2"])

    two.on("dialog", lambda dialog: dialog.accept())
    two.get_by_role("button", name="Delete this file").click()
    expect(one.locator("#files option")).to_have_text(["two = 2"])


def test_a_reload_in_mid_answer_keeps_what_had_arrived(page):
    puppet = Puppet(page)
    send(page, "Count")
    puppet.say("One, two, thr")
    expect(texts(page).last).to_contain_text("One, two, thr")
    page.reload()
    expect(texts(page)).to_have_text(["Count", "One, two, thr"])
    expect(page.locator(".answer .remark")).to_contain_text("closed before")

    puppet = Puppet(page)
    page.get_by_role("button", name="Continue").click()
    puppet.finish("ee.")
    expect(texts(page)).to_have_text(["Count", "One, two, three."])
    expect(page.get_by_role("button", name="Continue")).to_be_hidden()
    [request] = puppet.requests
    assert request["messages"][-1] == {"role": "assistant", "content": "One, two, thr"}
    assert request["continue_final_message"]


def test_a_retry_that_is_stopped_leaves_the_finished_answer(page):
    puppet = Puppet(page)
    puppet.answer("Hi", "Finished")
    for begun in ("", "Half"):
        page.get_by_role("button", name="Retry").click()
        puppet.say(begun)
        expect(texts(page).last).to_have_text(begun)
        page.locator("#stop").click()
        expect(texts(page).last).to_have_text("Finished")
    page.reload()
    expect(texts(page).last).to_have_text("Finished")
    expect(page.locator(".answer .stepper")).to_have_text("1 of 2")
    page.get_by_role("button", name="Next answer").click()
    expect(texts(page).last).to_have_text("Half")


def test_an_answer_goes_on_while_the_user_looks_elsewhere(page):
    puppet = Puppet(page)
    send(page, "Slow")
    page.get_by_role("button", name="Slow", exact=True).click()
    page.locator("#new-chat").click()
    puppet.answer("Quick", "Done")
    page.set_viewport_size({"width": 320, "height": 600})
    page.locator("#open-history").click()
    expect(page.get_by_role("button", name="Delete Slow")).to_have_css("opacity", "1")
    page.get_by_role("button", name="Slow", exact=True).click()
    page.locator("#open-history").click()
    page.keyboard.press("Escape")
    expect(page.locator("#history")).to_be_hidden()
    assert puppet.hung_up == [False, False]
    puppet.finish("At last", request=0)
    expect(texts(page)).to_have_text(["Slow", "At last"])
