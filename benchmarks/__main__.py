"""`python -m benchmarks NAME [OPTIONS]` runs one benchmark; with no name, `speed`. Run it on an idle machine."""

import ast
import runpy
import sys
from pathlib import Path


def benchmarks() -> dict[str, str]:
    """Each one's name, and its docstring's first line. They are not imported, since some need PyTorch or a browser."""
    here = Path(__file__).parent
    files = {path.parent.name: path for path in here.glob("*/__main__.py")}
    files |= {path.stem: path for path in here.glob("[!_]*.py") if "__main__" in path.read_text("utf-8")}
    summaries = {name: ast.get_docstring(ast.parse(path.read_bytes())) or "" for name, path in sorted(files.items())}
    return {name: summary.partition("\n")[0] for name, summary in summaries.items()}


def main() -> None:
    named = len(sys.argv) > 1 and not sys.argv[1].startswith("-")
    name = sys.argv.pop(1) if named else "speed"
    known = benchmarks()
    listing = "\n".join(f"{own:14} {summary}" for own, summary in known.items())
    if name == "list":
        print(listing)
    elif name in known:
        runpy.run_module(f"benchmarks.{name}", run_name="__main__", alter_sys=True)
    else:
        sys.exit(f"There is no benchmark {name!r}. These exist:\n{listing}")


if __name__ == "__main__":
    main()
