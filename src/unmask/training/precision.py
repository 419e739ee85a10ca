"""The cheapest arithmetic that a device can train in: bfloat16, or else the native core's int8."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from unmask import _core
from unmask.backends.native.backend import chosen_kernels
from unmask.backends.native.packing import Packer

_MIN_SIDE = 128  # of a matrix; below it, rounding the rows costs what the product saves


def fast_precision(device: torch.device) -> AbstractContextManager[object]:
    if has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    has_int8 = device.type == "cpu" and chosen_kernels() != "portable"
    return Int8Products(torch.get_num_threads()) if has_int8 else nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """In hardware: emulated, it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


class Int8Products(TorchFunctionMode):
    """Like autocast, for large linear layers and the gradients of their inputs. A weight's own stays in float32.

    A matrix that takes no gradient is packed once, and so must never change.
    """

    def __init__(self, threads: int) -> None:
        self._machine = _core.Machine(chosen_kernels(), threads)
        self._packer = Packer(self._machine, "int8")
        self._frozen = {transposed: WeakTensorKeyDictionary() for transposed in (False, True)}

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not functional.linear or kwargs or min(args[1].shape) < _MIN_SIDE:
            return func(*args, **kwargs or {})
        x, weight, *bias = args
        y = _Product.apply(x.flatten(0, -2), weight, self).unflatten(0, x.shape[:-1])
        return y + bias[0] if bias and bias[0] is not None else y

    def multiply(self, x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        """`linear(x, weight)`, or `linear(x, weight.T)`."""
        if (matrix := self._frozen[transposed].get(weight)) is None:
            matrix = self._packer.lone((weight.T if transposed else weight).detach().contiguous().numpy())
            if not weight.requires_grad:
                self._frozen[transposed][weight] = matrix
        y = x.new_empty(len(x), weight.shape[transposed])
        if len(x):
            self._machine.multiply(matrix, x.detach().contiguous().numpy(), y.numpy())
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, products: Int8Products) -> Tensor:
        context.products = products
        context.weight = weight
        context.save_for_backward(x if weight.requires_grad else None)
        return products.multiply(x, weight, transposed=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        of_x, of_weight, _ = context.needs_input_grad
        return (
            context.products.multiply(gradient, context.weight, transposed=True) if of_x else None,
            gradient.T @ context.saved_tensors[0] if of_weight else None,
            None,
        )
