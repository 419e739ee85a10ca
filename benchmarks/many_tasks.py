"""What ten times the tasks cost `eval` and `rank` in time and memory, against a mock that answers at once."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.endpoints import saying, serving


def cost(*arguments: object) -> str:
    began = time.perf_counter()
    command = [sys.executable, "-m", "unmask", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"unmask {arguments[0]} failed.")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - began:.1f} s, {peak_bytes / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks many_tasks", description=__doc__)
    parser.add_argument("--tasks", type=int, default=1000, help="in the smaller run")
    smaller = parser.parse_args().tasks
    for count in (smaller, 10 * smaller):
        with tempfile.TemporaryDirectory() as folder, serving(lambda _: saying("even")) as server:
            tasks, result, page = (Path(folder, name) for name in ("tasks.jsonl", "eval.json", "rank.html"))
            rows = ({"prompt": f"Is {n} odd or even?", "expected": ("even", "odd")[n % 2]} for n in range(count))
            tasks.write_text("\n".join(map(json.dumps, rows)))
            scoring = cost("eval", tasks, "--url", server.url, "--out", result)
            print(f"{count} tasks: eval {scoring}; rank {cost('rank', result, '--out', page)}")


if __name__ == "__main__":
    main()
