"""How long "Hi" takes beside each costly request, kept or hung up, and whether the memory comes back."""

import argparse
import contextlib
import json
import select
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.costly import CHAT, COSTLY, HI, Costly
from tests.support.servers import UNMASK, Server, serving

_HANG_UP_S = 0.7
_SETTLING_S = 3


@contextlib.contextmanager
def sent(server: Server, costly: Costly) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether all have been answered. Nothing is read, and leaving the block hangs up."""
    body = json.dumps(costly.body(10), ensure_ascii=False).encode()
    head = f"POST {costly.route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    address = ("127.0.0.1", server.client.base_url.port)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(costly.at_once)]
        threads = stack.enter_context(ThreadPoolExecutor(costly.at_once))
        for connection in connections:
            threads.submit(connection.sendall, head + body)
        is_stream = b'"stream": true' in body  # which begins to answer at once
        yield lambda: not is_stream and len(select.select(connections, [], [], 0)[0]) == len(connections)


def measure(server: Server, costly: Costly, seconds: float) -> dict[str, float]:
    def hi() -> float:
        return round(server.post(CHAT, **HI).seconds, 2)

    def resident_mb() -> int:
        return round(server.process.memory_info().rss / 1e6)

    # What is built once and kept: the vocabulary's index, and the pages of the weights.
    server.post(CHAT, **HI, structured_outputs={"json_object": True})
    alone = sorted(hi() for _ in range(3))[1]
    before = resident_mb()

    with sent(server, costly):
        time.sleep(_HANG_UP_S)
    hung_up = hi()

    with sent(server, costly) as answered:
        deadline = time.perf_counter() + seconds
        kept = [hi()]
        while not answered() and time.perf_counter() < deadline:
            kept.append(hi())
    time.sleep(_SETTLING_S)
    return {
        "alone (s)": alone,
        "after a hang-up (s)": hung_up,
        "slowest beside it (s)": max(kept),
        "times asked beside it": len(kept),
        "memory before (MB)": before,
        "memory afterwards (MB)": resident_mb(),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks isolation", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=COSTLY, default=COSTLY)
    parser.add_argument("--seconds", type=float, default=5, help="for which a costly request is kept, at most")
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    for name in args.only:
        with serving(*UNMASK, "--model", COSTLY[name].model, "--threads", args.threads) as server:
            print(json.dumps({name: measure(server, COSTLY[name], args.seconds)}), flush=True)


if __name__ == "__main__":
    main()
