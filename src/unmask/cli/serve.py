import contextlib
import logging
import signal
import sys
from typing import Annotated

from typer import Context, Option

from unmask.cli import options
from unmask.errors import UnmaskError
from unmask.frontend.runtime import DEFAULT_MODEL, Options
from unmask.library import names, records
from unmask.library.locating import locate
from unmask.library.residents import Residents
from unmask.progress import say
from unmask.request import parse

_KEY_HELP = "Clients must send it; may be repeated. Beyond loopback, one is made if none is given."
_ALLOW_HELP = "Requests may name this model of the library, or 'none'; may be repeated. If left out, any."
_CACHE_HELP = "Kept for finished requests' prefixes. If left out, enough for four conversations of 4,000 tokens."


def serve(
    command: Context,
    model_argument: options.ModelArgument = None,
    model: options.ModelOption = None,
    revision: options.RevisionOption = None,
    host: Annotated[str, Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    api_key: Annotated[list[str] | None, Option(metavar="KEY", envvar="UNMASK_API_KEY", help=_KEY_HELP)] = None,
    no_api_key: Annotated[bool, Option("--no-api-key", help="Lets in anyone who can reach the server.")] = False,
    allow_model: Annotated[list[str] | None, Option(metavar="NAME", help=_ALLOW_HELP)] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="A public name of this server.")] = None,
    allow_origin: Annotated[list[str] | None, Option(metavar="ORIGIN", help="Its web pages may call the API.")] = None,
    max_requests: Annotated[int, Option(min=1, help="Running and queued, for each replica. More get a 429.")] = 256,
    client_timeout: Annotated[int, Option(min=1, help="Seconds until a slow or silent client is dropped.")] = 75,
    drain_timeout: Annotated[int, Option(min=0, help="Seconds that requests get to finish on a stop.")] = 25,
    replicas: Annotated[int | None, Option(min=1, help="Runs this many engines on Ray Serve.")] = None,
    variant: options.VariantOption = None,
    decoding: options.DecodingOption = "auto",
    draft_model: options.DraftModelOption = None,
    denoiser: options.DenoiserOption = None,
    weights: options.WeightsOption = None,
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = None,
    compile: options.CompileOption = False,
    threads: options.ThreadsOption = None,
    context: options.ContextOption = None,
    prefix_cache_mb: Annotated[int | None, Option(help=_CACHE_HELP)] = None,
) -> None:
    """Answer requests over HTTP, as OpenAI, Anthropic and Ollama do."""
    from unmask.server.app import LocalService
    from unmask.server.http.auth import Auth, new_key
    from unmask.server.http.limits import Limits
    from unmask.server.http.listen import Port
    from unmask.server.http.middleware import Middleware, Service
    from unmask.server.http.preparation import tune_process

    # As a container's first process, it would otherwise ignore the signal while it loads.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if api_key and no_api_key:
        raise UnmaskError("--no-api-key contradicts the key in --api-key or UNMASK_API_KEY; leave one of them out.")
    others = _allowed(allow_model)
    if replicas and others:
        raise UnmaskError("Replicas serve one model; leave out --allow-model, and start a server for each.")
    claimed = Port(host, port)
    when_ready = [f"Playground at {claimed.url}/", f"Ready at {claimed.url}/v1"]
    if claimed.exposed and not api_key and not no_api_key:
        api_key = [new_key()]
        when_ready.insert(0, f"API key: {api_key[0]} (made for this run; to choose your own, set UNMASK_API_KEY)")
    auth = Auth(api_key or (), allow_host or (), allow_origin or (), claimed.exposed)
    _log_to_standard_error()
    total_requests = max_requests * (replicas or 1)

    with contextlib.ExitStack() as stack:
        service: Service
        if replicas:
            from unmask.server.replicas import cluster

            chosen = parse(Options, options.given(command, Options))
            located = locate(options.named_model(command) or DEFAULT_MODEL, revision)
            stack.enter_context(cluster.joined(min_cpus=replicas * (threads or 1)))
            from unmask.server.replicas.deployment import deployed

            service = stack.enter_context(deployed(located, chosen, replicas, total_requests))
        else:
            service = LocalService(Residents(options.open_runtime(command), others))
        say(*service.description)
        tune_process()
        app = auth.with_cors(Middleware(service, auth, Limits(total_requests, client_timeout)))
        claimed.serve(app, client_timeout, drain_timeout, on_ready=lambda: say(*when_ready))


def _allowed(asked: list[str] | None) -> set[str] | None:
    if not asked:
        return None
    installed = records.installed()
    allowed = set()
    for name in set(asked) - {"none"}:
        if not (record := names.find(name, installed)):
            raise UnmaskError(f"--allow-model names {name}, which is not in the library; {names.how_to_pull(name)}.")
        allowed.add(record.name)
    return allowed


def _log_to_standard_error() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    for name in ("unmask", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
    logging.getLogger("unmask").setLevel(logging.INFO)
