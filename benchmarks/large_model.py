"""Peak memory of a server that packs LLaDA-8B's whole shape to int4, then answers. It needs 21 GB of disk."""

import argparse
import os
import resource
import sys
import tempfile
from pathlib import Path

from benchmarks import random_llada
from benchmarks.whole_canvas import BLOCK, denoise
from tests.support.servers import UNMASK, serving


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks large_model", description=__doc__)
    for name, default in {"layers": random_llada.LAYERS, "prompt": 480, "threads": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNMASK_HOME"] = folder
        random_llada.write_checkpoint(Path(folder), args.layers)
        with serving(*UNMASK, "--model", folder, "--weights", "int4", "--threads", str(args.threads)) as server:
            packing = sum(server.process.cpu_times()[:2])
            denoise(server, args.prompt, BLOCK, 4, "dual")
        packed = sum(path.stat().st_size for path in Path(folder, "packed").iterdir())
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Packing took {packing:.0f} CPU seconds and wrote {packed / 1e9:.2f} GB")
    print(f"Peak resident memory, the mapped weights included: {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
