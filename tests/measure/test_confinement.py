import asyncio
import os

import pytest
from playwright.async_api import Error

from tests.support.endpoints import measure, saying, serving
from unmask.measure import confinement
from unmask.measure.browser import confined_browser
from unmask.measure.quality import sandbox

needs_landlock = pytest.mark.skipif(bool(confinement.obstacle()), reason="Landlock is not available.")


@needs_landlock
@pytest.mark.parametrize(
    "action",
    ["open(FILE).read()", "open(FILE, 'a').write('x')", "os.truncate(FILE, 0)", "os.remove(FILE)", "open(NEW, 'w')"],
)
def test_a_program_can_use_its_own_folder_and_no_other(tmp_path, action):
    (tmp_path / "notes").write_text("mine")

    def program(folder):
        return f"import os\nFILE, NEW = {f'{folder}/notes'!r}, {f'{folder}/new'!r}\n{action}"

    assert sandbox.passes(f"with open('notes', 'w') as file: file.write('its own')\n{program('.')}")
    assert not sandbox.passes(program(tmp_path))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"notes": "mine"}


@needs_landlock
def test_only_a_program_that_runs_to_its_end_passes(monkeypatch):
    monkeypatch.setenv("UNMASK_API_KEY", "hush")
    assert sandbox.passes("import os; assert 'UNMASK_API_KEY' not in os.environ")
    assert not sandbox.passes("raise SystemExit(0)")
    assert not sandbox.passes("import socket; socket.socket()")
    assert not sandbox.passes("import os; os.system('true')")
    monkeypatch.setattr(sandbox, "LIMIT_S", 1)
    assert not sandbox.passes("while True: pass")


def test_code_that_cannot_be_confined_is_not_even_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(confinement, "obstacle", lambda: "that needs Linux")
    with serving(lambda _: saying("pass")) as server:
        outcome, _ = measure(tmp_path, "eval", "humaneval", "--run-code", "--url", server.url)
    assert ("only where the operating system confines it" in str(outcome.exception), server.bodies) == (True, [])


@needs_landlock
def test_as_root_the_browser_cannot_read_the_users_files(tmp_path, chromium):
    if os.geteuid():
        pytest.skip("Other users get Chromium's own sandbox.")
    (file := tmp_path / "notes.txt").write_text("mine")

    async def visit():
        async with confined_browser(chromium) as browser:
            await (await browser.new_page()).goto(file.as_uri())

    with pytest.raises(Error, match="ERR_ACCESS_DENIED"):
        asyncio.run(visit())
