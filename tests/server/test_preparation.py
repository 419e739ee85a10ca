"""Work on a request before it reaches the engine holds up no smaller one, and is dropped on a hang-up."""

import asyncio
import gc
import threading
import time
import weakref

import pytest
from starlette.requests import ClientDisconnect, Request

from unmask.cancellation import check_cancelled
from unmask.server.http import preparation
from unmask.server.http.preparation import prepare

LARGE = 1 << 20


class Client:
    def __init__(self, size, work):
        self._messages = asyncio.Queue()
        self._messages.put_nowait({"type": "http.request", "body": b" " * size})
        self.result = asyncio.create_task(prepare(Request({"type": "http"}, self._messages.get), work))

    def hang_up(self):
        self._messages.put_nowait({"type": "http.disconnect"})


def test_large_requests_wait_for_each_other_while_a_small_one_passes_and_a_hang_up_drops_them():
    begun = []
    working = threading.Event()

    def endless():
        begun.append("large")
        working.set()
        for _ in range(3000):
            check_cancelled()
            time.sleep(0.01)
        begun.append("never dropped")

    async def scene():
        large = [Client(LARGE, endless) for _ in range(8)]
        assert await asyncio.to_thread(working.wait, 30)
        assert await Client(100, lambda: "Hi").result == "Hi"
        for client in reversed(large):
            client.hang_up()
            with pytest.raises(ClientDisconnect):
                await client.result
        assert await Client(LARGE, lambda: "next").result == "next"

    asyncio.run(scene())
    assert begun == ["large"]


def test_what_a_large_request_leaves_in_cycles_is_freed(monkeypatch):
    freed = threading.Event()

    class Compiled:
        def __init__(self):
            self.itself = self
            weakref.finalize(self, freed.set)

    async def scene():
        with preparation.returning_memory(LARGE):
            Compiled()
        assert await asyncio.to_thread(freed.wait, 30)

    monkeypatch.setattr(preparation, "_UNWINDING_S", 0)
    gc.disable()
    try:
        asyncio.run(scene())
    finally:
        gc.enable()
