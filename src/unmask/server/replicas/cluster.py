"""A Ray to run replicas on: the cluster in RAY_ADDRESS, or a small private one."""

import contextlib
import importlib.util
import logging
import os
import secrets
import signal
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from unmask import system
from unmask.errors import UnmaskError

_OBJECT_STORE_BYTES = 512 << 20  # only bodies and events pass through it, and it is taken as it is used


@contextlib.contextmanager
def joined(min_cpus: int) -> Iterator[None]:
    """Ray reads its settings when it is imported, so nothing may import it before this."""
    if importlib.util.find_spec("ray") is None:
        raise UnmaskError("--replicas needs Ray Serve; install it with `pip install 'ray[serve]'`.")
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ.update(
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system: listen on loopback, and seek no other address
            RAY_USAGE_STATS_ENABLED="0",
            RAY_AUTH_MODE="token",  # whoever can reach Ray can run code as this user
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            # Even with the dashboard and usage statistics off, this process asks the clouds' metadata addresses
            # where it is running. Ray has no setting to leave it out, and Serve has no use for it.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    num_cpus=max(min_cpus, system.default_threads()),
                    resources={"TPU": 0},  # detecting one asks a metadata address too
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                )
    except Exception as error:  # Ray raises nothing narrower
        place = f"join the Ray cluster at {address}; check RAY_ADDRESS" if address else "start Ray; see its logs"
        raise UnmaskError(f"Cannot {place} ({error!s:.200}).") from error
    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    finally:
        ray.shutdown()


def keep_replica_private() -> None:
    """Serve has each replica listen on every interface, even on a Ray that only this machine can reach."""
    import ray
    from ray._common.tls_utils import add_port_to_grpc_server as listen

    own = ray.util.get_node_ip_address()
    if own == "127.0.0.1":
        name = "ray.serve._private.replica.add_port_to_grpc_server"
        mock.patch(name, lambda server, _: listen(server, f"{own}:0")).start()


class Share(NamedTuple):
    """What one replica has."""

    cpus: int
    gpus: int
    cache: float  # of its machine's memory for KV cache, if that machine is as full of replicas as any can be


def share(replicas: int, threads: int | None, use_gpus: bool) -> Share:
    """Without `threads`, each has as many CPUs as leave room for all."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = int(use_gpus and any("GPU" in node for node in nodes))

    def places(cpus: int) -> list[float]:
        return [min(node.get("CPU", 0) // cpus, node.get("GPU", 0) if gpus else replicas, replicas) for node in nodes]

    choices = [threads] if threads else range(int(max(node.get("CPU", 0) for node in nodes)), 0, -1)
    for cpus in choices:
        if sum(places(cpus)) >= replicas:
            return Share(cpus, gpus, 1 / max(places(cpus)))
    raise UnmaskError(
        f"Ray has no room for that many replicas{', each with a GPU' * gpus}; lower --replicas or --threads."
    )
