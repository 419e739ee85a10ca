"""Muon for matrices and Adam for the rest, with a state that is plain tensors.

torch.optim.Muon orthogonalises in bfloat16, which many CPUs only emulate, and its checkpoints are pickles.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from unmask.loading.denoiser import is_matrix

_MATRIX_RATE = 0.004  # about the root mean square of a step, times five
_OTHER_RATE = 0.004
_DECAY = 0.1
_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.98

# Odd quintics that, one after the other, take singular values between 0.015 and 1 to within 20% of 1.
_QUINTICS = ((5.9675, -15.0669, 10.4914), (4.2309, -4.7447, 1.429), (2.4251, -1.7527, 0.4155))


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration, carried out on the small Gram matrix."""
    wide = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    gram = wide @ wide.T
    size = gram.norm() * 1.04 + 1e-30  # bounds the largest eigenvalue, with room for rounding
    gram = gram / size
    transform = None
    for index, (a, b, c) in enumerate(_QUINTICS, 1):
        step = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        step.diagonal().add_(a)
        transform = step if transform is None else step @ transform
        if index < len(_QUINTICS):
            gram = step @ gram @ step
    result = (transform / size.sqrt()) @ wide
    return result if wide is matrix else result.T


class Optimiser:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self.state = {f"{name}.momentum": torch.zeros_like(weight) for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            if not is_matrix(name, weight.shape):
                self.state[f"{name}.squares"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Applies and clears the gradients. Steps are numbered from 1, and `rate` scales the peak learning rates."""
        torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0)
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            momentum = self.state[f"{name}.momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            if is_matrix(name, weight.shape):
                update = orthogonalised(weight.grad.lerp_(momentum, _MOMENTUM))
                weight.mul_(1 - rate * _MATRIX_RATE * _DECAY)
                weight.sub_(update, alpha=rate * _MATRIX_RATE * 0.2 * max(weight.shape) ** 0.5)
            else:
                squares = self.state[f"{name}.squares"].lerp_(weight.grad.square(), 1 - _SQUARES_MOMENTUM)
                spread = (squares / (1 - _SQUARES_MOMENTUM**number)).sqrt_().add_(1e-9)
                weight.addcdiv_(momentum, spread, value=-rate * _OTHER_RATE / (1 - _MOMENTUM**number))
            weight.grad = None
