import threading

import pytest

from tests.support.endpoints import DONE
from unmask.errors import UnmaskError
from unmask.measure import client
from unmask.measure.browser import find_chromium


@pytest.fixture
def chromium():
    try:
        return find_chromium()
    except UnmaskError as error:
        pytest.skip(str(error))


@pytest.fixture
def replay(monkeypatch):
    """Streams stamped chunks in lockstep with the client's clock, so that times are exact on any machine."""

    class Clock:
        now, read = 0.0, threading.Event()

        @classmethod
        def perf_counter(cls):
            now = cls.now
            cls.read.set()
            return now

    def stream(chunks):
        began = Clock.now
        for at, chunk in [*chunks, (chunks[-1][0], DONE)]:
            Clock.now = began + at
            Clock.read.clear()
            yield chunk
            assert Clock.read.wait(60)

    monkeypatch.setattr(client, "time", Clock)
    return stream
