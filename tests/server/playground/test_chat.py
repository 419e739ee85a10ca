import io
import json
import re

from PIL import Image
from playwright.sync_api import expect

from tests.support.driving import Puppet, amend, ask, assert_accessible, dictate, send

CODE = 'def greet():  # a comment\n    return "hello"'
MARKDOWN = f"""# Title

Some **bold**, `code` and [a link](https://example.invalid/a).

1. One
   - nested
2. Two

| a | b |
| --- | --- |
| 1 | 2 |

```python
{CODE}
```"""


def test_an_answer_is_formatted_measured_copied_and_kept(page):
    assert_accessible(page)
    dictate(page, MARKDOWN)
    answer = ask(page, "Show me")
    for selector, text in {"h2": "Title", "strong": "bold", "ol ul li": "nested", "td >> nth=1": "2"}.items():
        expect(answer.locator(selector)).to_have_text(text)
    expect(answer.locator(".syntax-keyword")).to_have_text(["def", "return"])
    expect(answer.locator("a")).to_have_attribute("href", "https://example.invalid/a")
    expect(answer.locator(".figures")).to_have_text(re.compile(r"s to first word[\d.]+ tokens/s[\d.]+ tokens per"))
    for name, text in (("Copy code", CODE), ("Copy the answer", MARKDOWN)):
        page.get_by_role("button", name=name).click()
        assert page.evaluate("navigator.clipboard.readText()") == text

    before = answer.inner_text(), answer.locator(".track path").get_attribute("d")
    page.locator("#message").fill("Not sent yet")
    page.reload()
    expect(page.locator("#message")).to_have_value("Not sent yet")
    expect(answer).to_be_visible()
    assert (answer.inner_text(), answer.locator(".track path").get_attribute("d")) == before
    answer.get_by_role("button", name="Colour by pass").click()
    assert_accessible(page)

    page.get_by_role("button", name="New chat").click()
    expect(answer).to_have_count(0)
    page.get_by_role("button", name="Show me", exact=True).click()
    expect(answer).to_be_visible()
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete Show me").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.locator("#history li")).to_have_count(0)


def test_the_replay_shows_the_frames_that_the_server_sent(page):
    amend(page, max_tokens=300, temperature=1, seed=1, structured_outputs={"regex": "[a-z]{400}"})
    with page.expect_response("**/completions") as response:
        answer = ask(page)
    events = [json.loads(line[5:]) for line in response.value.text().splitlines() if line.startswith("data: {")]
    frames = [event for event in events if "diffusion_meta" in event]
    texts = [frame["choices"][0]["delta"]["content"] for frame in frames]
    scrub = """answer => {
        const slider = answer.querySelector("input"), prose = answer.querySelector(".prose");
        return Array.from({length: +slider.max + 1}, (_, index) => {
            slider.value = index;
            slider.dispatchEvent(new Event("input"));
            return [prose.textContent, prose.querySelectorAll(".drafted").length];
        });
    }"""
    drafts = [sum(token["state"] == "drafted" for token in frame["diffusion_meta"]["tokens"]) for frame in frames]
    shown = answer.evaluate(scrub)
    assert [count for _, count in shown] == drafts
    assert any(drafts)
    assert [text for text, _ in shown] == [text.replace("\n", "↵") for text in texts]

    expect(answer.locator(".badge")).to_be_hidden()
    answer.locator(".play").click()
    expect(answer.locator(".badge")).to_have_text(re.compile(r"Replay · (\d+× slower|true speed)"))  # noqa: RUF001
    answer.locator("input").press("End")
    answer.get_by_role("button", name="Colour by pass").click()
    passes = [token["pass"] for frame in frames for token in frame["diffusion_meta"]["tokens"]]
    tinted = answer.locator(".tint").evaluate_all("spans => spans.map(span => +span.dataset.pass)")
    assert tinted == [number for number in passes if number is not None]


def test_by_keyboard_alone_settings_send_stop_and_retry(page):
    def tab_to(selector, key="Tab"):
        for _ in range(30):
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
            page.keyboard.press(key)
        raise AssertionError(f"{key} never reaches {selector}")

    tab_to("#open-settings")
    page.keyboard.press("Enter")
    page.keyboard.type("Be brief.")
    tab_to("#temperature")
    page.keyboard.press("End")
    tab_to("#effort")
    page.keyboard.press("ArrowDown")
    assert_accessible(page)
    page.keyboard.press("Escape")

    sent = amend(page, ignore_eos=True)
    tab_to("#message", "Shift+Tab")
    page.keyboard.type("Go on\n")
    expect(page.locator(".answer .figures")).to_contain_text("tokens")
    page.keyboard.press("Escape")
    expect(page.locator(".remark").first).to_contain_text("Stopped.")
    assert [message["content"] for message in sent[0]["messages"]] == ["Be brief.", "Go on"]
    assert (sent[0]["temperature"], sent[0]["reasoning_effort"]) == (2, "instant")

    sent = dictate(page, "Again")
    tab_to(".retry", "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#chat .prose")).to_have_text(["Again"])
    ask(page, "More")
    assert [message["content"] for message in sent[-1]["messages"]] == ["Be brief.", "Go on", "Again", "More"]

    tab_to("#chat-tab", "Shift+Tab")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#canvas")).to_be_visible()


def test_a_broken_schema_is_refused_in_settings_and_a_sound_one_shapes_the_answer(page):
    def use(schema):
        page.locator("#schema").fill(schema)
        page.get_by_role("button", name="Done").click()

    page.locator("#open-settings").click()
    for schema, reason in (("[]", "in braces"), ("{oops", "not valid JSON"), ('{"type": "nothing"}', "nothing")):
        use(schema)
        expect(page.locator("#settings .notice")).to_contain_text(reason)
    page.keyboard.press("Escape")
    expect(ask(page, "Mine")).to_have_count(0)
    expect(page.locator("#chat-notice")).to_contain_text("nothing")
    expect(page.locator("#message")).to_have_value("Mine")

    page.locator("#open-settings").click()
    use('{"properties": {"a": {"enum": ["x"]}}, "required": ["a"], "type": "object", "additionalProperties": false}')
    expect(page.locator("#settings")).to_be_hidden()
    assert json.loads(ask(page).locator("pre").text_content()) == {"a": "x"}


def test_an_error_is_in_plain_words_and_stays_in_its_conversation(page):
    ask(page, "\u2603" * 40_000)
    expect(page.locator("#chat-notice")).to_contain_text("more than the model can read at once")
    page.locator("#new-chat").click()
    expect(page.locator("#chat-notice")).to_be_hidden()

    puppet = Puppet(page)
    send(page, "First")
    page.locator("#new-chat").click()
    puppet.send({"error": {"message": "It broke."}})
    page.get_by_role("button", name="First", exact=True).click()
    expect(page.locator(".answer .notice")).to_have_text("It broke.")
    expect(page.locator("#chat-notice")).to_be_hidden()


def test_a_double_click_sends_once_and_escape_stops_from_anywhere(page):
    puppet = Puppet(page)
    page.locator("#message").fill("Hi")
    page.get_by_role("button", name="Send").dblclick()
    assert puppet.hung_up == [False]
    page.locator("#chat-tab").focus()
    page.keyboard.press("Escape")
    assert puppet.hung_up == [True]


def test_the_prompts_progress_and_then_the_thinking_are_shown_live(page):
    puppet = Puppet(page)
    send(page, "Why?")
    puppet.send({"prompt_progress": {"total": 2048, "cache": 0, "processed": 512}})
    expect(page.locator(".reading")).to_have_text("Reading 512 of 2,048 tokens")
    puppet.send({"prompt_progress": {"total": 2048, "cache": 0, "processed": 2048}})
    for words in ("Let me ", "<b>see</b>."):
        puppet.send({"choices": [{"delta": {"reasoning_content": words}}]})
    thought = page.locator(".thinking p")
    expect(thought).to_have_text("Let me <b>see</b>.")
    expect(thought).to_be_visible()
    expect(page.locator(".reading")).to_be_hidden()
    puppet.finish("Because.")
    expect(thought).to_be_hidden()

    puppet.answer("And?", "So.")
    assert [message["content"] for message in puppet.requests[1]["messages"]] == ["Why?", "Because.", "And?"]
    page.reload()
    page.get_by_text("Thought for").click()
    expect(thought.first).to_be_visible()


def test_the_real_server_reports_progress_thinks_and_continues(page):
    page.locator("#open-settings").click()
    page.get_by_label("Thinking").select_option("low")
    page.keyboard.press("Escape")
    dictate(page, "So.")
    with page.expect_response("**/completions") as response:
        answer = ask(page, "Why? " * 200)
    assert '"prompt_progress"' in response.value.text()
    expect(answer.locator("summary")).to_contain_text("Thought for")
    expect(answer.locator(".prose")).to_have_text("So.")
    assert int(answer.get_by_role("slider").get_attribute("max")) <= len("So.") + 1  # no thinking is replayed

    amend(page, reasoning_effort="instant", max_tokens=3, logit_bias={"70": 100})  # one letter, again and again
    answer = ask(page)
    begun = answer.locator(".prose").inner_text()
    answer.get_by_role("button", name="Continue").click()
    expect(answer.locator(".figures")).to_contain_text("6 tokens")
    expect(answer.locator(".prose")).to_have_text(re.compile(f"^{begun}{begun[0]}+$"))


def test_images_are_offered_only_to_a_model_that_takes_them(page, server):
    expect(page.locator("#add-image")).to_be_hidden()
    models = server.client.get("/v1/models").json()
    models["data"][0]["input_modalities"].append("image")
    page.route("**/v1/models", lambda route: route.fulfill(json=models))
    page.reload()
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "png")
    with page.expect_file_chooser() as chooser:
        page.locator("#add-image").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png.getvalue()})
    url = page.locator("#attached img").get_attribute("src")
    sent = amend(page)
    ask(page, "What is it?")
    assert sent[0]["messages"][0]["content"][0] == {"type": "image_url", "image_url": {"url": url}}
    expect(page.locator("#chat-notice")).to_be_visible()  # the real model does not take them
    expect(page.locator("#attached img")).to_have_attribute("src", url)


def test_a_stream_that_is_cut_short_keeps_its_text_and_says_so(page):
    def cut(route):
        body = route.request.post_data_json | {"structured_outputs": {"choice": ["Partly"]}}
        events = route.fetch(post_data=body).text().split("\n\n")
        route.fulfill(body="".join(f"{event}\n\n" for event in events if "diffusion_meta" in event))

    page.route("**/completions", cut)
    answer = ask(page)
    expect(answer.locator(".prose")).to_have_text("Partly")
    expect(answer.locator(".notice")).to_contain_text("not answering")


def test_with_reduced_motion_drafts_do_not_flicker(page):
    watch = """() => new MutationObserver(() => window.drafts ||= !!document.querySelector("#turns .drafted"))
        .observe(document.body, {subtree: true, childList: true})"""
    for motion, drafts in (("no-preference", True), ("reduce", False)):
        page.emulate_media(reduced_motion=motion)
        page.reload()
        page.evaluate(watch)
        amend(page, max_tokens=2000, logit_bias={"100": 100, "101": 100})  # a text of two letters is worth drafting
        page.locator("#new-chat").click()
        expect(ask(page).locator(".badge")).to_be_hidden()  # the scrubber rests on the last frame
        assert page.evaluate("window.drafts") == drafts
