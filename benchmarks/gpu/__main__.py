"""Times steps of 1 to 256 rows, eager and compiled, with random weights at three published shapes.

It needs only PyTorch and NumPy: no download, no network, and no build of unmask. Run it from the repository's root.
"""

import argparse
import sys
import types
from pathlib import Path


def import_bare(*packages: str) -> None:
    """Makes packages' modules importable without running their `__init__`, which would import the server's needs."""
    for name in packages:
        sys.modules[name] = package = types.ModuleType(name)
        package.__path__ = [str(Path(__file__).parents[2].joinpath("src", *name.split(".")))]


if __name__ == "__main__":
    import_bare("unmask", "unmask.families")
    from benchmarks.gpu import shapes, steps

    parser = argparse.ArgumentParser("python -m benchmarks gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=shapes.SHAPES, default=list(shapes.SHAPES))
    parser.add_argument("--rows", nargs="+", type=int, choices=range(1, 257), default=[1, 4, 16, 64, 256], metavar="N")
    parser.add_argument("--context", type=int, choices=range(3585), default=1000, metavar="TOKENS")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--weights", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--minutes", type=float, default=8, help="what would end later is skipped, and listed")
    parser.add_argument("--shrunk", action="store_true", help="toy sizes, to see on a CPU that it all runs")
    parser.add_argument("--compiler", default="inductor", help="one of torch.compile's backends")
    sys.exit(steps.main(parser.parse_args()))
