"""The two ways in which a step sheds Python: the compiler fuses kernels, and a CUDA graph launches them at once.

What is compiled is one layer, not the network. Like layers share it, so warming up does not grow with depth.
"""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from unmask import system

COMPILER = "inductor"
REPLAYING = ("cuda",)  # the kinds of device that have graphs of their own

_MOST_VARIANTS = 1024  # of one function: buckets, times kinds of layer, times models. PyTorch would stop at 8

_Out = TypeVar("_Out")
_Function = TypeVar("_Function", bound=Callable[..., object])


def compiled(function: _Function) -> _Function:
    """Whole, or not at all: a graph break is an error."""
    return torch.compile(function, backend=COMPILER, fullgraph=True, dynamic=False)  # type: ignore[return-value]


def keep_kernels_at_home() -> None:
    """PyTorch's own place is a temporary folder, which a restart empties."""
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(system.home() / "compiled")


class Graphs(Generic[_Out]):
    """A function of fixed buffers, with a graph for each set of arguments. Off CUDA, it is simply called.

    The graphs share their memory, so an output holds only until the next call. The first call of each runs twice.
    """

    def __init__(self, function: Callable[..., _Out], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._captured: dict[Hashable, tuple[Callable[[], None], _Out]] = {}

    def __call__(self, *arguments: Hashable) -> _Out:
        if self._device.type not in REPLAYING:
            self.latest = self._run(*arguments)
            return self.latest
        if arguments not in self._captured:
            self._captured[arguments] = self._capture(functools.partial(self._run, *arguments))
        replay, self.latest = self._captured[arguments]
        replay()
        return self.latest

    def _run(self, *arguments: Hashable) -> _Out:
        with torch.no_grad(), _many_variants():
            return self._function(*arguments)

    def _capture(self, run: Callable[[], _Out]) -> tuple[Callable[[], None], _Out]:
        with torch.cuda.device(self._device):
            run()  # compiling and tuning wait for the device, which a capture forbids
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = run()
        return graph.replay, outputs

    @functools.cached_property
    def _pool(self) -> "torch.cuda._POOL_HANDLE":
        return torch.cuda.graph_pool_handle()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


_many_variants = functools.partial(
    torch._dynamo.config.patch, recompile_limit=_MOST_VARIANTS, accumulated_recompile_limit=_MOST_VARIANTS
)
