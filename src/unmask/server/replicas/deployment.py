"""Several engines on Ray Serve. Ray places, picks, checks and replaces them; this only carries requests across."""

import asyncio
import contextlib
import logging
import re
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Receive, Scope, Send

from unmask.engine import Load
from unmask.errors import UnavailableError, UnmaskError
from unmask.frontend.runtime import Options
from unmask.library import install, names
from unmask.library.locating import Located
from unmask.library.residents import Residents
from unmask.server.app import LocalService
from unmask.server.http.auth import CLIENT, KEY_HEADERS
from unmask.server.http.metrics import Loads
from unmask.server.http.preparation import off_loop, returning_memory, tune_process, unless_hung_up
from unmask.server.http.request_log import Report, report_of
from unmask.server.protocols.responses.ids import HOME, new_home
from unmask.server.replicas import cluster
from unmask.server.replicas.affinity import affinity_of

_CROWD = 4  # past this many requests in hand with one prefix, an idle replica is worth more than a cached prefix
_ASSIGNMENT_S = 20
_ATTEMPTS = 3
_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_CARRIED = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", CLIENT)


class Replica:
    """Runs in a process of Ray's."""

    def __init__(self, model: Located, options: Options, cache_share: float) -> None:
        cluster.keep_replica_private()
        self._runtime = install.load(model, options, cache_share)
        self._local = LocalService(Residents(self._runtime))
        self._answering: set[asyncio.Task[None]] = set()
        tune_process()

    async def check_health(self) -> None:
        if not self._runtime.engine.alive:
            raise UnavailableError("The engine has stopped.")

    async def describe(self) -> tuple[str, list[str]]:
        return self._local.model, self._runtime.describe()

    async def load(self) -> tuple[str, Load]:
        return serve.get_replica_context().replica_id.unique_id, self._runtime.engine.load()

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[tuple[Message | None, Report]]:
        """Yields None on taking the request, and then the response's messages. Being cancelled is a hang-up."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        hung_up = asyncio.Event()

        async def receive() -> Message:
            await hung_up.wait()
            return {"type": "http.disconnect"}

        async def answer_locally() -> None:
            with returning_memory(len(body)):
                await self._local.answer(scope, body, receive, messages.put)

        def ended(task: asyncio.Task[None]) -> None:
            self._answering.discard(task)
            messages.put_nowait(None)

        yield None, report_of(scope)
        task = asyncio.create_task(answer_locally())
        self._answering.add(task)
        task.add_done_callback(ended)
        try:
            while message := await messages.get():
                yield message, report_of(scope)
            task.result()
        finally:
            hung_up.set()


class Replicas:
    """Stands where one engine's routes would."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle = handle
        self._in_hand: Counter[str] = Counter()
        self.model, self.description = handle.describe.remote().result()

    async def answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        await unless_hung_up(receive, self._route(scope, body, send))

    async def loads(self) -> Loads:
        try:
            results = await self._handle.broadcast("load").results_async(timeout_s=5, return_exceptions=True)
        except (TimeoutError, serve.exceptions.RayServeException):
            return {}
        return {(self.model, result[0]): result[1] for result in results if isinstance(result, tuple)}

    async def _route(self, scope: Scope, body: bytes, send: Send) -> None:
        prefix, home = await off_loop(lambda: affinity_of(scope["path"], body), len(body))
        session = prefix if self._in_hand[prefix] < _CROWD else ""
        if scope["path"].startswith("/v1/responses"):  # a stored response is found only where it was made
            session = scope[HOME] = home or new_home(session)
        self._in_hand[prefix] += 1
        try:
            await self._relay(session, scope, body, send)
        finally:
            self._in_hand -= Counter([prefix])

    async def _relay(self, session: str, scope: Scope, body: bytes, send: Send) -> None:
        """If a replica dies before the client has heard from it, another is asked."""
        handle: Any = self._handle.options(method_name="answer", stream=True, session_id=session)
        heard = False
        for _ in range(_ATTEMPTS):
            response = handle.remote(carried(scope), body)
            try:
                async with asyncio.timeout(_ASSIGNMENT_S):
                    await anext(response)
                async for message, report in response:
                    vars(report_of(scope)).update(vars(report))
                    heard = True
                    await send(message)
                return
            except (ActorDiedError, ActorUnavailableError):
                if heard:
                    break
            except TimeoutError:
                raise UnavailableError("No replica is ready; try again shortly.") from None
            finally:
                response.cancel()
        raise UnavailableError("The replica stopped before it finished; send the request again.")


def carried(scope: Scope) -> Scope:
    """What a replica is told of a request. The key has been checked, and goes to no other machine."""
    headers = [(name, value) for name, value in scope["headers"] if name.decode("latin-1") not in KEY_HEADERS]
    return {name: scope[name] for name in _CARRIED} | {"headers": headers, HOME: scope.get(HOME)}


@contextlib.contextmanager
def deployed(model: Located, options: Options, count: int, max_requests: int) -> Iterator[Replicas]:
    """Within `cluster.joined`. It leaves a shared cluster as it found it, but for Serve's controller."""
    threads = options.threads if "threads" in options.model_fields_set else None
    share = cluster.share(count, threads, use_gpus=options.backend != "native" and options.device != "cpu")
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options={"num_cpus": share.cpus, "num_gpus": share.gpus},
        # The middleware does the refusing, and a GET must not wait behind answers.
        max_ongoing_requests=max_requests + 64,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,  # the middleware has drained by then
        graceful_shutdown_timeout_s=2,
        request_router_config={
            "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
        },
        logging_config=_QUIET,
    )
    model = replace(model, source=_absolute(model.source))
    denoiser = options.denoiser and _absolute(options.denoiser)
    draft_model = options.draft_model and _absolute(options.draft_model)
    options = options.model_copy(update={"threads": share.cpus, "denoiser": denoiser, "draft_model": draft_model})
    name = f"unmask-{uuid.uuid4().hex[:8]}"
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    try:
        try:
            handle = serve.run(deployment.bind(model, options, share.cache), name=name, route_prefix=None)
        except RuntimeError as error:
            traceback = serve.status().applications[name].deployments["Replica"].message
            own = re.findall(r"^unmask\.errors\.\w+: (.+)", traceback, re.MULTILINE)
            raise UnmaskError(own[-1] if own else f"The replicas did not start: {traceback or error}") from error
        yield Replicas(handle)
    finally:
        serve.delete(name)


def _absolute(source: str | Path) -> str:
    """A replica may have another working directory. A hub name stays as it is."""
    return names.absolute(source) if Path(source).exists() else str(source)
