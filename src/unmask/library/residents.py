"""The models that a server has in memory. They share one budget and one pool, and a leased one is never unloaded."""

import asyncio
import contextlib
import gc
import logging
import math
import time
import weakref
from collections.abc import Collection, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any

from unmask import system
from unmask.errors import RequestError, UnavailableError, UnmaskError
from unmask.frontend.runtime import Neighbours, Options, Runtime
from unmask.library import install, names, records
from unmask.library.locating import MODEL_OPTIONS, Located
from unmask.library.marks import InUse
from unmask.library.records import Card, Record
from unmask.library.survey import card_of
from unmask.loading import hub
from unmask.progress import gigabytes

logger = logging.getLogger(__name__)

_LETTING_GO_S = (0, 0.02, 0.2)  # a request that has ended may hold its model a moment longer


@dataclass(eq=False)
class Resident:
    runtime: Runtime
    card: Card
    leases: int = 0
    used_at: float = field(default_factory=time.monotonic)
    keep_alive_s: float = math.inf  # how long it stays when it is idle, and nothing needs its room
    expiry: asyncio.TimerHandle | None = None


class _Unwanted(Exception):
    """All who waited for a model have hung up."""


class Residents:
    """All its methods are for the event loop's thread.

    Models load one at a time, in the order in which they were asked for. A model that must make room takes no new
    request, and leaves when its answers have ended; those that ask for it meanwhile wait for its next turn.
    """

    def __init__(self, default: Runtime, others: Collection[str] | None = ()) -> None:
        """`others` are the library's models that may be asked for, and None is all. A model alone is never unloaded."""
        self.default = default.checkpoint.name
        self.description = default.describe()
        self.serves_all = others is None
        self._others = others
        self._can_switch = others is None or bool(others)
        self._default_source = default.source
        self._default_options = default.options
        self._default_card = card_of(default)
        self._default_mark = InUse(self.default)  # also while it is unloaded
        self._budget = default.budget
        self._machine = default.machine
        self._loaded = {self.default: Resident(default, self._default_card)}
        self._leaving: list[Resident] = []
        self._waiting: dict[str, list[asyncio.Future[Resident]]] = {}
        self._turn = asyncio.Lock()  # which wakes in the order of arrival
        self._released = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> list[Resident]:
        return list(self._loaded.values())

    def _records(self) -> dict[str, Record]:
        installed = records.installed() if self._can_switch else ()
        return {record.name: record for record in installed if self._others is None or record.name in self._others}

    def cards(self) -> list[Card]:
        """The default first."""
        stored = {name: record.card for name, record in self._records().items() if name.lower() != self.default.lower()}
        cards = {self.default: self._default_card} | stored
        return [self._loaded[name].card if name in self._loaded else card for name, card in cards.items()]

    def name_for(self, asked: str) -> str | None:
        """Only names are compared: what a request says is never looked for on the disk or on the hub."""
        if asked.lower() in (self.default.lower(), self._default_source.lower()):
            return self.default
        if asked in self._loaded:
            return asked
        return names.match(asked, [*self._records(), self.default]) or names.match(asked, [self.default])

    def is_ready(self, name: str) -> bool:
        """Whether a lease would be given at once."""
        return name in self._loaded and self._loaded[name] not in self._leaving

    async def lease(self, name: str) -> Resident:
        """One of `name_for`'s models, until `release`."""
        if self.is_ready(name):
            return self._lease(self._loaded[name])
        if name not in self._waiting:
            self._waiting[name] = []
            self._start(self._load_in_turn(name))
        promised: asyncio.Future[Resident] = asyncio.get_running_loop().create_future()
        self._waiting[name].append(promised)
        try:
            return await promised
        except asyncio.CancelledError:
            if promised.done() and not promised.cancelled() and not promised.exception():
                self.release(promised.result())
            self._released.set()  # a load that nobody waits for can stop
            raise

    def release(self, resident: Resident) -> None:
        resident.leases -= 1
        if not resident.leases:
            resident.used_at = time.monotonic()
            self._expire_when_idle(resident)
            self._released.set()

    async def unload(self, name: str) -> None:
        """Now if it is idle, and else when its answers have ended."""
        if self._can_switch and name in self._loaded:
            self._loaded[name].keep_alive_s = 0
            if not self._loaded[name].leases:
                await self._unload_if_expired(name)

    def _lease(self, resident: Resident) -> Resident:
        resident.leases += 1
        resident.used_at = time.monotonic()
        if resident.expiry:
            resident.expiry.cancel()
        return resident

    def _expire_when_idle(self, resident: Resident) -> None:
        name = resident.card.name
        if self._can_switch and resident.keep_alive_s < math.inf:
            loop = asyncio.get_running_loop()
            resident.expiry = loop.call_later(resident.keep_alive_s, lambda: self._start(self._unload_if_expired(name)))

    async def _unload_if_expired(self, name: str) -> None:
        async with self._turn:
            if name in self._loaded and _has_expired(self._loaded[name]):
                await self._unload([name])

    async def _load_in_turn(self, name: str) -> None:
        async with self._turn:
            try:
                while name not in self._loaded and self._is_wanted(name):
                    with contextlib.suppress(_Unwanted):
                        self._loaded[name] = await self._load(name)
            except Exception as error:
                for promised in self._promises(name):
                    promised.set_exception(_failure(name, error))
            else:
                for promised in self._promises(name):
                    promised.set_result(self._lease(self._loaded[name]))
            finally:
                self._leaving = []

    def _promises(self, name: str) -> Iterator[asyncio.Future[Resident]]:
        return (promised for promised in self._waiting.pop(name) if not promised.cancelled())

    def _is_wanted(self, name: str) -> bool:
        return not all(promised.cancelled() for promised in self._waiting[name])

    async def _load(self, name: str) -> Resident:
        located, options = self._located(name)
        loop = asyncio.get_running_loop()

        def make_room(size: int) -> None:
            asyncio.run_coroutine_threadsafe(self._make_room(name, size), loop).result()

        def load() -> Resident:
            with hub.without_downloads():
                runtime = install.load(located, options, neighbours=Neighbours(self._machine, make_room))
            return Resident(runtime, card_of(runtime))

        resident = await asyncio.to_thread(load)
        self._machine = self._machine or resident.runtime.machine
        logger.info("Loaded %s, with %s of memory", name, gigabytes(resident.runtime.memory))
        return resident

    def _located(self, name: str) -> tuple[Located, Options]:
        options = self._default_options
        if name == self.default:
            return Located(self._default_source, name), options
        if not (record := self._records().get(name)):
            raise RequestError(f"{name} has just been removed; pull it again.", "model", "model_not_found")
        return Located.of(record), Options(**options.model_dump(exclude=MODEL_OPTIONS))

    async def _make_room(self, name: str, size: int) -> None:
        while True:
            if not self._is_wanted(name):
                raise _Unwanted
            self._leaving = self._to_unload(size)
            if not any(resident.leases for resident in self._leaving):
                break
            self._released.clear()
            await self._released.wait()
        leaving = [resident.card.name for resident in self._leaving]
        self._leaving = []
        await self._unload(leaving)

    def _to_unload(self, size: int) -> list[Resident]:
        """The longest idle first. One that is leaving is not used anew, so the choice does not waver."""
        staying = sorted(self._loaded.values(), key=lambda resident: (resident.leases > 0, resident.used_at))
        leaving = []
        while staying and size + sum(resident.runtime.memory for resident in staying) > self._budget:
            leaving.append(staying.pop(0))
        return leaving

    async def _unload(self, leaving: list[str]) -> None:
        if leaving:
            # Only the thread holds them, so that they are gone when it has let go.
            await asyncio.to_thread(_close, [self._loaded.pop(name) for name in leaving])
            logger.info("Unloaded %s", ", ".join(leaving))

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _has_expired(resident: Resident) -> bool:
    early_s = 0.05  # a timer may fire a tick before its time
    return not resident.leases and time.monotonic() + early_s >= resident.used_at + resident.keep_alive_s


def _failure(name: str, error: Exception) -> Exception:
    """Without the traceback, which holds a model that is half loaded."""
    if isinstance(error, RequestError):
        return RequestError(str(error), error.param, error.code)
    if isinstance(error, MemoryError):
        return UnavailableError(f"There was not enough memory to load {name}; free some, or ask for a smaller model.")
    if isinstance(error, UnmaskError):
        return RequestError(f"{name} cannot be loaded: {error}", "model", "model_not_loadable")
    logger.error("Loading %s failed", name, exc_info=error)
    return UnmaskError(f"Loading {name} failed inside the server; its log has the cause.")


def _close(residents: list[Resident]) -> None:
    backends = [weakref.ref(resident.runtime.backend) for resident in residents]
    while residents:
        residents.pop().runtime.close()
    for seconds in _LETTING_GO_S:
        time.sleep(seconds)
        gc.collect()
        if not any(backend() for backend in backends):
            break
    else:  # a server freezes all that it has at its start, its first model included
        gc.unfreeze()
        gc.collect()
        gc.freeze()
    system.release_freed_memory()
