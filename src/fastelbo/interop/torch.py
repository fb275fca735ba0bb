"""A scalar whose gradient comes with its value, as a PyTorch autograd function."""

import functools
from collections.abc import Callable
from typing import Any

import torch


class PrecomputedGradientFunction(torch.autograd.Function):
    """`function` maps a list of NumPy arrays to a scalar and its gradient with respect to each."""

    @staticmethod
    def forward(context: Any, function: Callable[..., Any], *tensors: Any) -> Any:
        host_tensors = [x.detach().cpu().double() if x.is_floating_point() else x.cpu() for x in tensors]
        value, gradients = function([x.numpy() for x in host_tensors])
        context.save_for_backward(
            *(x.new_tensor(gradient) for x, gradient in zip(tensors, gradients, strict=True))
        )
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in tensors), torch.float32)
        return tensors[0].new_tensor(value, dtype=dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, adjoint: Any) -> Any:
        return None, *(adjoint * gradient for gradient in context.saved_tensors)
