"""Scripts hold PyTorch tensors. For a kernel in another framework, they get the source of one of these."""

from collections.abc import Callable
from typing import Any


def through_numpy(call: Callable[..., Any], *tensors: Any) -> Any:
    import importlib

    import numpy

    import torch

    def array(x: Any) -> Any:
        name = str(x.dtype).removeprefix("torch.")
        dtype = getattr(numpy, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
        return x.detach().view(getattr(torch, f"int{8 * x.itemsize}")).numpy().view(dtype)

    def tensor(x: Any) -> Any:
        return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))

    return torch.utils._pytree.tree_map_only(numpy.ndarray, tensor, call(*map(array, tensors)))


def through_cupy(call: Callable[..., Any], *tensors: Any) -> Any:
    import cupy

    import torch

    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        result = call(*(cupy.from_dlpack(x.detach()) for x in tensors))
        return torch.utils._pytree.tree_map_only(cupy.ndarray, torch.utils.dlpack.from_dlpack, result)


def through_jax(call: Callable[..., Any], *tensors: Any) -> Any:
    import os

    import jax

    import torch

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.

    def array(x: Any) -> Any:
        return jax.numpy.from_dlpack(x.detach().clone(memory_format=torch.contiguous_format))

    def tensors_of(arrays: Any) -> Any:
        return tuple(torch.utils.dlpack.from_dlpack(x).clone() for x in arrays)

    def with_learned(learned: Any) -> Any:
        return call(*(learned[i] if i in learned else array(x) for i, x in enumerate(tensors)))

    learned = {i: array(x) for i, x in enumerate(tensors) if x.requires_grad}
    result, pull = jax.vjp(with_learned, learned) if learned else (with_learned({}), with_learned)
    leaves, tree = jax.tree.flatten(result)

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(*_: Any) -> Any:
            return tensors_of(leaves)

        @staticmethod
        def backward(_: Any, *gradients: Any) -> Any:
            return tensors_of(pull(jax.tree.unflatten(tree, map(array, gradients)))[0].values())

    return jax.tree.unflatten(tree, Bridge.apply(*(tensors[i] for i in learned)))  # type: ignore[no-untyped-call]
