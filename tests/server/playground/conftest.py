import pytest

from tests.support import tiny
from tests.support.browsing import browsing
from tests.support.servers import UNMASK, serving
from unmask.errors import UnmaskError


@pytest.fixture(scope="package")
def browser():
    try:
        with browsing() as browser:
            yield browser
    except UnmaskError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    model = tiny.write_model(tmp_path_factory.mktemp("roomy") / "tiny", max_position_embeddings=32768)
    denoiser = tiny.write_denoiser(tmp_path_factory.mktemp("denoiser"), model)
    options = ("--model", str(model), "--denoiser", str(denoiser), "--backend", "native", "--threads", "1")
    with serving(*UNMASK, *options) as server:
        yield server


@pytest.fixture
def context(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield context


@pytest.fixture
def visit(context):
    """Opens a server's page. Whatever the test does there, none of its scripts may fail or ask another host."""
    faults = []

    def open_page(server, tab=""):
        page = context.new_page()
        url = str(server.client.base_url)
        page.on("pageerror", lambda error: f"{url}/playground/" in (error.stack or "") and faults.append(error))
        page.on(
            "request",
            lambda request: request.frame.parent_frame or request.url.startswith(url) or faults.append(request),
        )
        page.goto(f"{url}/#/{tab}")
        page.locator("#model:not([hidden]), #connection:not([hidden])").wait_for(state="attached")
        return page

    yield open_page
    assert faults == []


@pytest.fixture
def page(visit, server):
    return visit(server)
