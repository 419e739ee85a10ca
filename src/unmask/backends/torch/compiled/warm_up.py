"""Makes every graph while the model loads, so that no answer waits for the compiler."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.progress import track

from unmask.backends.torch import PageCount
from unmask.backends.torch.compiled.backend import BUCKETS, CompiledBackend
from unmask.backends.torch.compiled.graphs import keep_kernels_at_home
from unmask.families.architecture import Architecture
from unmask.loading.checkpoint import Checkpoint
from unmask.progress import say


def open_compiled(
    checkpoint: Checkpoint,
    device: str,
    weights: str,
    threads: int,
    page_count: PageCount,
    kind: type[CompiledBackend] = CompiledBackend,
) -> CompiledBackend | None:
    """None if there is no use in trying."""
    if reason := _obstacle(checkpoint.architecture, device):
        say_eager(checkpoint.name, reason)
        return None
    backend = kind(checkpoint, device, weights, threads, page_count)
    if all_made(checkpoint.name, backend.compile):
        backend.price_rows()
        backend.description = backend.description.replace(")", ", compiled)", 1)
    else:
        backend.stay_eager()
    return backend


def all_made(name: str, first_calls: Callable[[], Sequence[Callable[[], object]]]) -> bool:
    """A terminal gets a bar, and a log a line for each graph."""
    keep_kernels_at_home()
    console = Console(stderr=True)
    try:
        calls = first_calls()
        shown = track(calls, "Compiling", console=console, transient=True, disable=not console.is_terminal)
        for number, call in enumerate(shown, 1):
            if not console.is_terminal:
                say(f"Compiling {name}: graph {number} of {len(calls)}")
            call()
    except Exception as error:  # the compiler, its own compilers and the driver raise all kinds
        cause = getattr(error, "inner_exception", error)
        first_line = str(cause).strip().partition("\n")[0]
        say_eager(name, f"compiling failed ({type(cause).__name__}: {first_line:.200})")
        return False
    return True


def _obstacle(shape: Architecture, device: str) -> str | None:
    if device.partition(":")[0] not in BUCKETS:
        return f"steps are compiled only for {' and '.join(BUCKETS)}"
    if shape.torch_only:
        return "its layers are transformers' own"
    if shape.state_elements:
        return "its recurrent layers cannot be compiled"
    return None


def say_eager(name: str, reason: str) -> None:
    say(f"Running {name} eagerly, as {reason}.")
