"""What a model or a user writes stays text, and a previewed page stays in its box."""

import contextlib
import select
import socket

import pytest
from playwright.sync_api import expect

from tests.support.driving import ask, dictate, inside_preview


@pytest.fixture
def elsewhere():
    """An address of our own, over TCP and UDP, and a way to ask whether anything has knocked there."""
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(tcp.getsockname())
        yield f"127.0.0.1:{tcp.getsockname()[1]}", lambda: select.select([tcp, udp], [], [], 0.3)[0]


def test_markup_stays_text(page, elsewhere):
    address, knocks = elsewhere
    lines = [
        f'Look <img src="http://{address}/" onerror="alert(1)"> <script>alert(1)</script>',
        f"![picture](http://{address}/a.png)",
        "[one](javascript:alert(1)) [two](JaVaScRiPt:alert(1)) [three](data:text/html,x) [four](//host/)",
    ]
    dictate(page, "\n".join(lines))
    ask(page, lines[0])
    assert page.locator("#chat .prose").inner_text().split("\n") == lines
    expect(page.locator(".question")).to_have_text(lines[0])
    expect(page.locator("#chat :is(img, script), #turns a")).to_have_count(0)
    assert not knocks()


def test_a_previewed_page_runs_and_reaches_nothing(page, elsewhere, server):
    address, knocks = elsewhere
    html = f"""<button onclick="this.textContent = localStorage.getItem('score')">Play</button><p></p>
<a href="http://{address}/">Leave</a><img src="http://{address}/"><script src="http://{address}/"></script>"""
    script = f"""localStorage.setItem("score", 7);
const tries = [
  () => fetch("http://{address}/", {{mode: "no-cors"}}),
  () => fetch("{server.client.base_url}/health", {{mode: "no-cors"}}),
  () => new RTCPeerConnection({{iceServers: [{{urls: "stun:{address}"}}]}}),
  () => parent.document.title,
  () => top.sessionStorage.length,
  () => indexedDB.open("unmask"),
  () => open("http://{address}/").name,
  () => top.location = "http://{address}/",
];
Promise.allSettled(tries.map(async (one) => one()))
  .then((ends) => document.querySelector("p").textContent = ends.map((end) => end.status).join(" "));"""
    dictate(page, f"Here:\n```html\n{html}\n```\n```js\n{script}\n```")
    ask(page)
    inside = inside_preview(page)
    expect(inside.locator("p")).to_have_text(" ".join(["rejected"] * 8))
    expect(page.locator("#chat .problems")).to_contain_text("was not loaded")
    inside.locator("button").click()
    expect(inside.locator("button")).to_have_text("7")

    inside.get_by_role("link").click()
    expect(page.locator("#chat .messages")).to_contain_text("cannot follow the link")
    inside.locator("p").evaluate(f"() => location = 'http://{address}/'")
    expect(page.locator("#chat .problems")).to_contain_text("tried to leave")
    assert not knocks()
    with contextlib.closing(socket.create_connection(("127.0.0.1", int(address.split(":")[1])))):
        assert knocks()


def test_only_the_packages_files_are_served(server):
    index = server.client.get("/")
    assert index.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert server.client.get("/", headers={"if-none-match": index.headers["etag"]}).status_code == 304
    assert server.client.get("/playground/main.js").headers["content-type"].startswith("text/javascript")
    assert "@codemirror/view" in server.client.get("/playground/vendor/codemirror-licences.txt").text
    for name in ("..%2F__init__.py", "lib", "nothing.js"):
        assert server.client.get(f"/playground/{name}").status_code == 404
