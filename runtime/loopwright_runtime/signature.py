"""Matching a call's arguments to an operator's parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_runtime.arguments import scalar_encoder
from loopwright_runtime.header import declaration
from loopwright_runtime.manifest import Manifest, Tensor


@dataclass(frozen=True, slots=True)
class Route:
    """Where each value is in `(*positional, *named.values(), *stored)`, for one way of writing the call."""

    stored: tuple[object, ...]
    inputs: tuple[tuple[int, np.dtype[Any], Tensor], ...]
    sizes: tuple[tuple[int, str], ...]
    scalars: tuple[tuple[int, Callable[[object], bytes]], ...]
    stored_scalars: bytes
    """When the call passes no scalar, `scalars` is empty and these are the slots."""


def route_call(manifest: Manifest, bound: Mapping[str, object], positional: int, named: Sequence[str]) -> Route:
    """Raises `TypeError`, as Python does, for arguments that are unknown, repeated or missing."""
    passed = name_arguments(manifest, bound, positional, named)
    defaults = {scalar.name: scalar.default for scalar in manifest.scalars if scalar.default is not None}
    stored = {name: value for name, value in {**defaults, **bound}.items() if name not in passed}
    places = {name: place for place, name in enumerate([*passed, *stored])}
    if missing := [name for name in _required(manifest) if name not in places]:
        raise TypeError(f"{manifest.name}() is missing {', '.join(missing)}; it takes ({describe(manifest, bound)})")

    passes_scalars = any(scalar.name in passed for scalar in manifest.scalars)
    encoders = {scalar.name: scalar_encoder(scalar) for scalar in manifest.scalars}
    return Route(
        stored=tuple(stored.values()),
        inputs=tuple((places[tensor.name], tensor.dtype.numpy, tensor) for tensor in manifest.inputs),
        sizes=tuple((places[name], name) for name in size_names(manifest) if name in places),
        scalars=tuple((places[name], encode) for name, encode in encoders.items() if passes_scalars),
        stored_scalars=b"".join(encode(stored[name]) for name, encode in encoders.items() if not passes_scalars),
    )


def name_arguments(manifest: Manifest, bound: Mapping[str, object], positional: int, named: Sequence[str]) -> list[str]:
    """The names of the arguments, in the order passed. Positional ones fill the parameters that are not bound."""
    open_parameters = [name for name in manifest.parameters if name not in bound]
    if positional > len(open_parameters):
        raise TypeError(f"{manifest.name}() got {positional} arguments, but takes ({describe(manifest, bound)})")
    known = {*manifest.parameters, *size_names(manifest)}
    for name in named:
        if name in bound:
            raise TypeError(f"{manifest.name}() has {name} bound already; bind the original kernel to change it")
        if name not in known:
            raise TypeError(f"{manifest.name}() has no parameter {name!r}; it takes ({describe(manifest, bound)})")
        if name in open_parameters[:positional]:
            raise TypeError(f"{manifest.name}() got {name} twice, by position and by name")
    return [*open_parameters[:positional], *named]


def size_names(manifest: Manifest) -> list[str]:
    return [*(size.name for size in manifest.free_sizes), *manifest.fixed_sizes]


def describe(manifest: Manifest, bound: Mapping[str, object]) -> str:
    """The parameters that remain to be passed, as an operator would declare them."""
    texts = {size.name: f"{size.name}: size" for size in manifest.free_sizes}
    texts |= {name: f"{name}: size = {value}" for name, value in manifest.fixed_sizes.items()}
    texts |= {tensor.name: declaration(tensor) for tensor in manifest.inputs}
    for scalar in manifest.scalars:
        default = "" if scalar.default is None else f" = {scalar.default}"
        texts[scalar.name] = f"{scalar.name}: {scalar.dtype.name}{default}"
    names = dict.fromkeys([*manifest.parameters, *_required(manifest)])
    return ", ".join(texts.get(name, name) for name in names if name not in bound)


def _required(manifest: Manifest) -> list[str]:
    return [
        *(tensor.name for tensor in manifest.inputs),
        *(scalar.name for scalar in manifest.scalars if scalar.default is None),
        *(size.name for size in manifest.free_sizes if not size.sources),
    ]
