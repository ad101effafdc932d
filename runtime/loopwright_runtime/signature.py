"""Matching a call's arguments to an operator's parameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from loopwright_runtime.arguments import scalar_encoder
from loopwright_runtime.header import declaration
from loopwright_runtime.manifest import Manifest, Tensor
from loopwright_runtime.names import as_identifier
from loopwright_runtime.program import Slots

Values: TypeAlias = Any
"""A call's arguments: the dictionary itself if all are passed by name, and else a tuple in the order passed."""
Place: TypeAlias = int | str
"""An index into those."""
Inputs: TypeAlias = tuple[tuple[Place, int, np.dtype[Any], Tensor], ...]
"""The place and the slot of each input passed."""


@dataclass(frozen=True, slots=True)
class Route:
    """Where the values go, for one way of writing the call."""

    slots: Slots
    """Filled in for bound values and defaults."""
    inputs: Inputs
    scalars: tuple[tuple[Place, int, Callable[[object], bytes]], ...]
    sizes: tuple[tuple[Place, str], ...]


def route_call(manifest: Manifest, bound: Mapping[str, Any], positional: int, named: Sequence[str]) -> Route:
    """Raises `TypeError`, as Python does, for arguments that are unknown, repeated or missing."""
    names = name_arguments(manifest, bound, positional, named)
    require_all(manifest, bound, names)
    return route_of(manifest, bound, dict(zip(names, range(len(names)) if positional else named, strict=True)))


def require_all(manifest: Manifest, bound: Mapping[str, Any], names: Sequence[str]) -> None:
    if missing := [name for name in required(manifest) if name not in names and name not in bound]:
        raise TypeError(f"{manifest.name}() is missing {', '.join(missing)}; it takes ({describe(manifest, bound)})")


def route_of(manifest: Manifest, bound: Mapping[str, Any], places: Mapping[str, Place]) -> Route:
    return Route(
        slots=bound_slots(manifest, bound),
        inputs=tuple(
            (places[tensor.name], slot, tensor.dtype.numpy, tensor)
            for slot, tensor in enumerate(manifest.inputs, len(manifest.scalars))
            if tensor.name in places
        ),
        scalars=tuple(
            (places[scalar.name], slot, scalar_encoder(scalar))
            for slot, scalar in enumerate(manifest.scalars)
            if scalar.name in places
        ),
        sizes=tuple((places[name], name) for name in size_names(manifest) if name in places),
    )


def bound_slots(manifest: Manifest, bound: Mapping[str, Any]) -> Slots:
    """The slots of the scalars and inputs. Those with neither a bound value nor a default are zero."""
    values = [(scalar, bound.get(scalar.name, scalar.default)) for scalar in manifest.scalars]
    return [
        *(b"" if value is None else scalar_encoder(scalar)(value) for scalar, value in values),
        *(bound[tensor.name].ctypes.data if tensor.name in bound else 0 for tensor in manifest.inputs),
    ]


def name_arguments(manifest: Manifest, bound: Mapping[str, object], positional: int, named: Sequence[str]) -> list[str]:
    """The names of the arguments, in the order passed. Positional ones fill the parameters that are not bound."""
    open_parameters = [name for name in manifest.parameters if name not in bound]
    if positional > len(open_parameters):
        raise TypeError(f"{manifest.name}() got {positional} arguments, but takes ({describe(manifest, bound)})")
    known = {*manifest.parameters, *size_names(manifest)}
    named = [as_identifier(name) for name in named]
    for name in named:
        if name in bound:
            raise TypeError(f"{manifest.name}() has {name} bound already; bind the original kernel to change it")
        if name not in known:
            raise TypeError(f"{manifest.name}() has no parameter {name!r}; it takes ({describe(manifest, bound)})")
        if name in open_parameters[:positional]:
            raise TypeError(f"{manifest.name}() got {name} twice, by position and by name")
        if named.count(name) > 1:
            raise TypeError(f"{manifest.name}() got {name} twice, in two spellings")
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
    names = dict.fromkeys([*manifest.parameters, *required(manifest)])
    return ", ".join(texts.get(name, name) for name in names if name not in bound)


def required(manifest: Manifest) -> list[str]:
    return [
        *(tensor.name for tensor in manifest.inputs),
        *(scalar.name for scalar in manifest.scalars if scalar.default is None),
        *(size.name for size in manifest.free_sizes if not size.sources),
    ]
