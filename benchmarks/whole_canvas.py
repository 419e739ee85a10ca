"""A whole-canvas model in four bits, against llama.cpp's diffusion program. The weights are random."""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path

from benchmarks import random_llada
from tests.support.servers import UNMASK, Server, Timed, serving

BLOCK = 32


def denoise(server: Server, prompt: int, tokens: int, steps: int, cache: str) -> Timed:
    settings = {"canvas_length": tokens, "block_length": BLOCK, "steps_per_block": steps * BLOCK // tokens}
    body = {"prompt": "a" * prompt, "max_tokens": tokens, "ignore_eos": True, "diffusion": settings | {"cache": cache}}
    answer = server.post("/v1/completions", **body)
    done = (answer.body["usage"]["prompt_tokens"], answer.tokens)
    if done != (prompt, tokens):
        raise SystemExit(f"The server read and wrote {done} tokens, not {(prompt, tokens)}.")
    return answer


def peer_seconds(program: Path, model: Path, prompt: int, tokens: int, steps: int, threads: int) -> float:
    """Its passes alone, by its own clock: neither its loading nor its sampling counts against it."""
    canvas = str(prompt + tokens)
    flags = ["--ubatch-size", canvas, "--batch-size", canvas, "--ctx-size", canvas, "--threads", str(threads)]
    # Its other schedule, by blocks, shares the steps out over the prompt's blocks as well.
    flags += ["--diffusion-steps", str(steps), "--diffusion-eps", "0.001", "--temp", "0"]
    done = subprocess.run(
        [program, "--model", model, "--prompt", "a" * prompt, *flags], capture_output=True, check=False
    )
    log = (done.stdout + done.stderr).decode(errors="replace")
    times = re.search(r"total time: ([\d.]+)ms.*sampling time per step: ([\d.]+)ms", log)
    if done.returncode or not times:
        raise SystemExit(f"{program} failed:\n{log[-2000:]}")
    return (float(times[1]) - steps * float(times[2])) / 1000


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks whole_canvas", description=__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="llama-diffusion-cli, built for this CPU")
    parser.add_argument("--folder", type=Path, help="keeps the 6 GB of files for another run")
    for name, default in {"layers": 4, "prompt": 128, "tokens": 128, "steps": 32, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    work = (args.prompt, args.tokens, args.steps)

    with tempfile.TemporaryDirectory() as temporary:
        folder = (args.folder or Path(temporary)) / f"llada-{args.layers}"
        os.environ["UNMASK_HOME"] = str(folder)
        if not (theirs := folder / "q4_0.gguf").exists():
            random_llada.write_checkpoint(folder, args.layers)
            random_llada.write_gguf(theirs, args.layers)
        with serving(*UNMASK, "--model", str(folder), "--weights", "int4", "--threads", str(args.threads)) as server:
            denoise(server, 1, BLOCK, 1, "none")  # brings the weights into memory
            ours = {cache: denoise(server, *work, cache) for cache in ("none", "dual")}
        peer = peer_seconds(args.peer, theirs, *work, args.threads)

    print(f"llama.cpp          {peer:6.1f} s")
    for cache, answer in ours.items():
        passes = answer.body["timings"]["forward_passes"]
        print(f"unmask, cache {cache} {answer.seconds:6.1f} s in {passes} passes, {peer / answer.seconds:.2f}x")


if __name__ == "__main__":
    main()
