"""JAX: dense arrays, streams of its own, and `vjp`."""

import contextlib
import ctypes
import math
import os
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy

from . import _abi
from ._axes import shape_in
from ._bridges import through_jax
from ._dlpack import Export
from ._errors import Outcome, headline
from ._framework import Array, Arrays, Framework, Pullback, Strided
from ._library import Inconclusive, InputError


class Hosting(Framework):
    xp = jax.numpy
    dtypes = ("float32", "float16", "bfloat16")
    requires = ("contiguous", "align=16")
    bridge = staticmethod(through_jax)

    def __init__(self, device: str) -> None:
        super().__init__(device)
        # Its usual allocator takes most of the GPU and gives nothing back, and the reference needs room too.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
        jax.config.update("jax_traceback_filtering", "off")  # type: ignore[no-untyped-call]
        warnings.filterwarnings("ignore", ".*align", module="jax.*")  # It then copies.
        kind, _, index = device.partition(":")
        try:
            self._device = jax.devices(kind)[int(index or 0)]
        except RuntimeError as error:
            raise Inconclusive(f"JAX {jax.__version__} sees no GPU ({error}); pass --device cpu") from None

    @classmethod
    def is_array(cls, value: object) -> bool:
        return isinstance(value, jax.Array)

    @classmethod
    def describe(cls, array: Array) -> Strided:
        if isinstance(array, jax.core.Tracer) or len(array.devices()) != 1:
            raise InputError("is being traced, or lies on several devices")
        (device,) = array.block_until_ready().devices()
        order = array.format.layout.major_to_minor
        stride = [
            math.prod(array.shape[x] for x in order[order.index(axis) + 1 :]) for axis in range(array.ndim)
        ]
        where = "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
        return Strided(
            array.unsafe_buffer_pointer(), array.dtype.name, array.itemsize, array.shape, tuple(stride), where
        )

    @classmethod
    def on_host(cls, array: Array) -> Array:
        return numpy.asarray(array)

    def lend(self, view: _abi.Tensor, axes: str = "bhsd") -> Array:
        dtype, shape, stride = _abi.DTYPES[view.dtype], shape_in(axes, view.size), shape_in(axes, view.stride)
        if 0 in shape:
            return self.filled(shape, 0, dtype)
        # It borrows only what is dense and in order.
        order = list(range(len(shape)))
        if _is_permuted(shape, stride):
            order.sort(key=lambda axis: -stride[axis])
        sizes = [shape[axis] for axis in order]
        dense = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        if any(stride[axis] != step for axis, step in zip(order, dense, strict=True) if shape[axis] > 1):
            raise Outcome(_abi.REFUSED, "JAX takes only dense arrays")
        array = jax.numpy.from_dlpack(Export(view.data, dtype, sizes, dense, self.device))
        return array if order == sorted(order) else array.transpose(numpy.argsort(order).tolist())

    def run(
        self, call: _abi.Call, function: Callable[[Arrays], object], arguments: Arrays, learned: list[str]
    ) -> tuple[object, Pullback | None]:
        if not learned:
            return jax.block_until_ready(function(arguments)), None  # type: ignore[no-untyped-call]
        try:
            result, pull = jax.vjp(
                lambda x: function(arguments | x), {name: arguments[name] for name in learned}
            )
        except (NotImplementedError, ValueError, AssertionError) as error:  # It may just have no derivative.
            refusal = Outcome(_abi.NO_BACKWARD, headline(error))

            def refuse(out: Array, dout: Array) -> Arrays:
                raise refusal

            return self.run(call, function, arguments, [])[0], refuse

        def pull_back(out: Array, dout: Array) -> Arrays:
            cotangents = jax.tree.map(
                lambda x: dout.astype(x.dtype) if x is out else jax.numpy.zeros_like(x), result
            )
            return jax.block_until_ready(pull(cotangents)[0])  # type: ignore[no-any-return, no-untyped-call]

        return jax.block_until_ready(result), pull_back  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def during(self, call: _abi.Call, guarded: bool) -> Iterator[None]:
        if self.device != "cpu":
            driver, stream, capturing = (
                ctypes.CDLL("libcuda.so.1"),
                ctypes.c_void_p(call.stream),
                ctypes.c_int(),
            )
            driver.cuStreamIsCapturing(stream, ctypes.byref(capturing))
            if capturing:
                raise Outcome(_abi.REFUSED, "JAX runs on streams of its own, which cannot be recorded")
            driver.cuStreamSynchronize(stream)
        with jax.default_device(self._device):
            yield


def _is_permuted(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    steps = [step for size, step in zip(shape, stride, strict=True) if size > 1]
    return steps != sorted(steps, reverse=True)
