"""Starts `unmask serve` for the endpoints that have no address, and measures it from outside like any other."""

import contextlib
import platform
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence

from unmask import system
from unmask.errors import UnmaskError
from unmask.measure.endpoint import Endpoint


@contextlib.contextmanager
def started(endpoints: Sequence[Endpoint], threads: int | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        urls: dict[str | None, str] = {}
        for endpoint in endpoints:
            if endpoint.local:
                if endpoint.source not in urls:
                    urls[endpoint.source] = stack.enter_context(_serving(endpoint.source, threads))
                endpoint.url = urls[endpoint.source]
                endpoint.hardware = endpoint.hardware or this_machine(threads)
        yield


def this_machine(threads: int | None = None) -> str:
    processor = platform.machine()
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as facts:  # noqa: PTH123
        processor = next((line.partition(":")[2].strip() for line in facts if "model name" in line), processor)
    cores = f"{threads} threads" if threads else f"{system.default_threads()} cores"
    return f"{processor}, {cores}, {system.memory_bytes() / 2**30:.0f} GB, {platform.system()}"


@contextlib.contextmanager
def _serving(model: str | None, threads: int | None) -> Iterator[str]:
    command = [sys.executable, "-m", "unmask", "serve", "--port", "0"]
    if model:
        command += ["--model", model]
    if threads:
        command += ["--threads", str(threads)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace")
    assert process.stderr
    try:
        for line in process.stderr:
            if line.startswith("unmask: "):
                raise UnmaskError(line.removeprefix("unmask: ").strip())
            sys.stderr.write(line)
            if ready := re.match(r"Ready at (\S+/v1)", line):
                threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()  # a full pipe would block
                yield ready[1]
                return
        raise UnmaskError("The local server ended before it was ready; run `unmask serve` to see why.")
    finally:
        process.kill()
        process.wait()
