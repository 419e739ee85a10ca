"""Three models, memory for two, and eight clients. Does every answer come, unchanged, and does the memory come back?"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

from tests.support.servers import UNMASK, Server, Timed, serving

CLIENTS = 8
MODELS = ("smollm2:135m", "smollm2:360m", "smol-diffusion")
QUESTION = [{"role": "user", "content": "Name a river."}]


def ask(server: Server, model: str) -> Timed:
    return server.post("/v1/chat/completions", model=model, messages=QUESTION, max_tokens=8)


def loaded(server: Server) -> set[str]:
    return {model["name"] for model in server.client.get("/api/ps").json()["models"]}


def settled_mb(server: Server, models: Sequence[str]) -> float:
    """With the same two models in memory each time."""
    for model in models:
        ask(server, model)
    time.sleep(2)
    return server.process.memory_info().rss / 1e6


def switch(server: Server, models: Sequence[str], switches: int) -> dict[str, Any]:
    alone = {model: ask(server, model).text for model in models}
    before = settled_mb(server, models)
    over = threading.Event()

    def client(seed: int) -> list[tuple[float, bool]]:
        draw = random.Random(seed)
        answers = []
        while not over.is_set():
            model = draw.choice(models)
            answer = ask(server, model)
            answers.append((answer.seconds, answer.text == alone[model]))
        return answers

    loads = Counter[str]()
    most_at_once = 0
    peak = before
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, seed) for seed in range(CLIENTS)]
        try:
            last = loaded(server)
            while loads.total() < switches and not any(own.done() for own in clients):
                time.sleep(0.05)
                now = loaded(server)
                loads.update(now - last)
                last = now
                most_at_once = max(most_at_once, len(now))
                peak = max(peak, server.process.memory_info().rss / 1e6)
                if len(now) == len(models):
                    sys.exit("All the models fit at once; lower --memory-gb.")
        finally:
            over.set()
    by_client = [own.result() for own in clients]  # which raises any request's error
    seconds = [taken for taken, _ in chain(*by_client)]
    return {
        "switches": loads.total(),
        "most models in memory": most_at_once,
        "answers of each client": [len(answers) for answers in by_client],
        "answers unlike the same alone": sum(not is_same for _, is_same in chain(*by_client)),
        "seconds for an answer, median and longest": [round(statistics.median(seconds), 2), round(max(seconds), 2)],
        "resident MB before, at most and after": [round(size) for size in (before, peak, settled_mb(server, models))],
    }


def median_seconds(*arguments: str) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "unmask", *arguments], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return round(statistics.median(times), 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks switching", description=__doc__)
    parser.add_argument("--models", nargs=3, default=MODELS)
    parser.add_argument("--memory-gb", default="2.2", help="enough for any two of them, and not for all")
    parser.add_argument("--switches", type=int, default=100)
    parser.add_argument("--threads", default="2")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:  # a library of its own
        os.environ.update({"UNMASK_HOME": home, "UNMASK_MEMORY_GB": args.memory_gb})
        for name in args.models:
            subprocess.run([sys.executable, "-m", "unmask", "pull", name], check=True, stdout=sys.stderr)
        commands = {f"seconds for `unmask {word}`": median_seconds(word) for word in ("list", "--version")}
        with serving(*UNMASK, args.models[0], "--threads", args.threads) as started:
            print(json.dumps(commands | switch(started, args.models, args.switches), indent=2))
