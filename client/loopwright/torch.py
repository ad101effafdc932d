"""Kernels as PyTorch's custom operators. A kernel takes tensors as it is; an operator also fits into traced graphs.

import loopwright.torch

dense = loopwright.torch.op(kernel.bind(W=weight, Bias=bias))
model = torch.compile(lambda x: dense(x) + x, fullgraph=True)
"""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

import torch
from numpy import ndarray
from torch._library.custom_ops import CustomOpDef

from loopwright._torch_shapes import result_shapes
from loopwright_runtime import signature
from loopwright_runtime.kernel import Kernel, caller_of
from loopwright_runtime.names import in_ascii
from loopwright_runtime.tensors import Tensors

__all__ = ["op"]

_NAMESPACE: Final = "loopwright"
_TENSORS: Final = Tensors(torch)
_numbers: Final = defaultdict[str, Iterator[int]](itertools.count)


def op(kernel: Kernel) -> CustomOpDef:
    """A new operator that calls the kernel, and that `torch.compile` can trace, with dynamic shapes too.

    It takes the kernel's parameters that are not bound, by position or by name, and has no `out`. It follows the
    kernel's upgrades with no new compilation. It has no gradient until you give it one with `register_autograd`.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"op takes a kernel, such as lw.build or Client.kernel gives, not a {type(kernel).__name__}")
    adapter = _Adapter(kernel)
    schema = adapter.schema()
    operator = torch.library.custom_op(adapter.new_name(schema), adapter.call, mutates_args=(), schema=schema)
    operator.register_fake(adapter.trace)
    return operator


class _Adapter:
    """No swap changes a kernel's signature, sizes or bound values, so these are read once."""

    def __init__(self, kernel: Kernel) -> None:
        caller = caller_of(kernel)
        self._kernel = kernel
        self._manifest = manifest = caller.manifest
        self._bound_shapes, self._bound_sizes = caller.bound_shapes_and_sizes()
        self._home = torch.device("cuda", caller.home[1]) if caller.home and caller.home[1] >= 0 else "cpu"
        self._required = [name for name in signature.required(manifest) if name not in caller.bound]
        self._by_position = [name for name in manifest.parameters if name not in caller.bound]
        self._by_name_only = [name for name in self._required if name not in self._by_position]
        self._names = {in_ascii(name): name for name in (*self._by_position, *self._by_name_only)}

    def schema(self) -> str:
        manifest = self._manifest
        types = {tensor.name: "Tensor" for tensor in manifest.inputs}
        for scalar in manifest.scalars:
            types[scalar.name] = "float" if scalar.dtype.is_float else "SymInt" if scalar.dtype.is_integer else "bool"

        def declaration(name: str) -> str:
            return f"{types.get(name, 'SymInt')}{'?' * (name not in self._required)} {in_ascii(name)}"

        # None stands for the kernel's own default. As in Python, only the last parameters can have one.
        needed = max((place + 1 for place, name in enumerate(self._by_position) if name in self._required), default=0)
        parameters = [declaration(name) + "=None" * (place >= needed) for place, name in enumerate(self._by_position)]
        if self._by_name_only:
            parameters += ["*", *map(declaration, self._by_name_only)]
        is_single = manifest.returns_tuple and len(manifest.results) == 1  # A schema has no tuple of one.
        results = "Tensor[]" if is_single else ", ".join(["Tensor"] * len(manifest.results))
        return f"({', '.join(parameters)}) -> ({results})"

    def new_name(self, schema: str) -> str:
        """PyTorch's caches on disk know an operator only by its name, so all that `trace` depends on goes into it."""
        manifest = self._manifest
        traced = schema, manifest.operator_id, manifest.results, manifest.fixed_sizes, self._home
        digest = hashlib.sha256(repr((traced, self._bound_shapes, self._bound_sizes)).encode()).hexdigest()
        stem = f"{in_ascii(manifest.name).strip('_')}_{digest[:12]}"
        return f"{_NAMESPACE}::op_{stem}_{next(_numbers[stem])}"

    def call(self, /, *positional: Any, **named: Any) -> Any:
        returned = self._kernel(**self._arguments(positional, named))
        results = returned if self._manifest.returns_tuple else (returned,)
        # A call that passes no tensor gives NumPy's arrays.
        return self._returned([_TENSORS.from_array(each) if type(each) is ndarray else each for each in results])

    def trace(self, /, *positional: Any, **named: Any) -> Any:
        manifest, values = self._manifest, self._arguments(positional, named)
        tensors = {tensor.name: values[tensor.name] for tensor in manifest.inputs if tensor.name in values}
        shapes = self._bound_shapes | {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        sizes = self._bound_sizes | {name: values[name] for name in signature.size_names(manifest) if name in values}
        device = next((tensor.device for tensor in tensors.values()), self._home)
        results = [
            torch.empty(shape, dtype=_TENSORS.dtypes[result.dtype.name], device=device)
            for result, shape in zip(manifest.results, result_shapes(self._kernel, shapes, sizes), strict=True)
        ]
        return self._returned(results)

    def _returned(self, results: list[torch.Tensor]) -> Any:
        if len(results) > 1:
            return tuple(results)
        return results if self._manifest.returns_tuple else results[0]

    def _arguments(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        values = dict(zip(self._by_position, positional, strict=False))
        values |= {self._names[name]: value for name, value in named.items()}
        return {name: value for name, value in values.items() if value is not None}
