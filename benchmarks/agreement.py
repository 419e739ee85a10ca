"""Times llama.cpp's server with `unmask bench` and with guidellm, on the same prompts, and compares completion times.

The tools cannot time the same requests, and a machine drifts. So each is also set against the server's own log.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.support.servers import serving
from unmask.loading.download import SMALL_MODEL

_SAME = {"temperature": 0, "cache_prompt": False}


def with_bench(url: str, folder: Path, length: int, requests: int) -> list[float]:
    """Also leaves its prompts for guidellm."""
    out = folder / "bench.json"
    options = f"--url {url} --lengths {length} --requests {requests} --concurrency 1 --seed 0".split()
    command = [sys.executable, "-m", "unmask", "bench", *options, "--extra", json.dumps(_SAME), "--out", str(out)]
    subprocess.run(command, check=True, capture_output=True)
    sent = json.loads(out.read_bytes())["requests"]
    rows = [{"system": own["messages"][0]["content"], "prompt": own["messages"][1]["content"]} for own in sent]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return [own["completion_s"] for own in sent]


def with_guidellm(program: str, url: str, folder: Path, length: int, requests: int) -> list[float]:
    out = folder / "guidellm.json"
    options = {
        "--backend": {"kind": "openai_http", "target": url, "max_tokens": length, "extras": {"body": _SAME}},
        "--profile": {"kind": "synchronous"},
        "--constraint": {"kind": "max_requests", "count": requests},
        "--tokenizer": {"kind": "huggingface_auto", "model": SMALL_MODEL},
        "--data": {"kind": "json_file", "path": str(folder / "prompts.jsonl")},
        "--output": {"kind": "json", "path": str(out)},
    }
    command = [program, "run", "--disable-console", *(f"{name}={json.dumps(own)}" for name, own in options.items())]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return [own["request_latency"] for own in json.loads(out.read_bytes())["benchmarks"][0]["requests"]["successful"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks agreement", description=__doc__)
    parser.add_argument("server", help="the command that starts llama-server, without --port")
    parser.add_argument("--guidellm", default="guidellm", help="its program")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--requests", type=int, default=6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log, times = Path(folder) / "server.log", []
        with serving(*shlex.split(args.server), "--log-file", str(log)) as server:
            for name, tool in (("unmask bench", with_bench), ("guidellm", partial(with_guidellm, args.guidellm))):
                seen = sum(tool(str(server.client.base_url), Path(folder), args.length, args.requests))
                logged = re.findall(r"total time = +([\d.]+) ms", log.read_text(errors="replace"))[-args.requests :]
                worked = sum(map(float, logged)) / 1000
                times.append((seen, seen / worked))
                print(f"{name}: {seen:.3f} s in all, where the server logged {worked:.3f} s")
    raw, steadied = (ours / theirs for ours, theirs in zip(*times, strict=True))
    print(f"unmask bench / guidellm: {raw:.3f}; each over the server's own time: {steadied:.3f}")
