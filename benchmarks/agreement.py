"""Times one server with `unmask bench` and with guidellm, on the same prompts, and compares completion times."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.servers import serving
from unmask.runtime import DEFAULT_MODEL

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
        "--tokenizer": {"kind": "huggingface_auto", "model": DEFAULT_MODEL},
        "--data": {"kind": "json_file", "path": str(folder / "prompts.jsonl")},
        "--output": {"kind": "json", "path": str(out)},
    }
    command = [program, "run", "--disable-console", *(f"{name}={json.dumps(own)}" for name, own in options.items())]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return [own["request_latency"] for own in json.loads(out.read_bytes())["benchmarks"][0]["requests"]["successful"]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("server", help="the command that starts it, without --port")
    parser.add_argument("--guidellm", default="guidellm", help="its program")
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--requests", type=int, default=6)
    args = parser.parse_args()
    with serving(*shlex.split(args.server)) as server, tempfile.TemporaryDirectory() as folder:
        run = str(server.client.base_url), Path(folder), args.length, args.requests
        # Before and after, so that a drift of the machine shows, and cancels.
        before, theirs, after = with_bench(*run), with_guidellm(args.guidellm, *run), with_bench(*run)
    for name, seconds in (("unmask bench", before), ("guidellm", theirs), ("unmask bench", after)):
        print(f"{name}: {sum(seconds) / len(seconds):.3f} s a request, over {len(seconds)}")
    print(f"unmask bench / guidellm: {(sum(before) + sum(after)) / 2 / sum(theirs):.3f}")
