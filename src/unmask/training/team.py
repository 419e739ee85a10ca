"""The processes of a run, as Accelerate finds them. Without a launcher there is one."""

from collections.abc import Sequence

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor


class Team:
    def __init__(self, on_cpu: bool) -> None:
        self._state = PartialState(cpu=on_cpu or not torch.cuda.is_available())
        self.size: int = self._state.num_processes
        self.rank: int = self._state.process_index
        self.leads = self.rank == 0  # the one that speaks and saves
        self.device = "cpu" if self._state.device.type == "cpu" else str(self._state.device)

    def meet(self) -> None:
        self._state.wait_for_everyone()

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, and in one exchange."""
        if self.size > 1:
            means = reduce(torch.cat([tensor.flatten() for tensor in tensors]), "mean")
            for tensor, mean in zip(tensors, means.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))

    def disband(self) -> None:
        self.meet()
        self._state.destroy_process_group()
