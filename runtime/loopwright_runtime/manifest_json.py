"""A manifest as plain JSON data, and back.

Reading ignores unknown fields, so a later release may add optional ones without a new format version.
"""

import math
import re
from dataclasses import fields, is_dataclass
from typing import Any, Final, TypeVar

from loopwright_runtime.dtypes import DTYPES, DType
from loopwright_runtime.manifest import Fault, FreeSize, Manifest, Scalar, SizeSource, Tensor
from loopwright_runtime.numerics import DEFAULT_NUMERICS

T = TypeVar("T")

_C_IDENTIFIER: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_LEFT_OUT: Final[tuple[object, ...]] = (
    ("launcher", None),
    ("size_ranges", {}),
    ("numerics", DEFAULT_NUMERICS),
    ("architecture_specific", False),
)
"""An optional field is left out at its default, so that adding one changes no existing artifact's name."""


def to_json(value: Any) -> Any:
    """A manifest, or any part of one, as JSON data. JSON has no infinity or NaN, so those become text."""
    match value:
        case DType():
            return value.name
        case tuple():
            return [to_json(item) for item in value]
        case float() if not math.isfinite(value):
            return str(value)
        case dict():
            return {name: to_json(item) for name, item in value.items()}
        case _ if is_dataclass(value):
            items = [(field.name, getattr(value, field.name)) for field in fields(value)]
            return {name: to_json(item) for name, item in items if (name, item) not in _LEFT_OUT}
        case _:
            return value


def from_json(data: dict[str, Any]) -> Manifest:
    """Raises `ValueError` for data that is not a consistent manifest."""
    manifest = Manifest(
        name=_field(data, "name", str),
        operator_id=_field(data, "operator_id", str),
        symbol=_field(data, "symbol", str),
        compiler_version=_field(data, "compiler_version", str),
        isa=_field(data, "isa", str),
        features=_items(data, "features", str),
        threads=_field(data, "threads", int),
        parameters=_items(data, "parameters", str),
        inputs=tuple(map(_tensor, _items(data, "inputs", dict))),
        results=tuple(map(_tensor, _items(data, "results", dict))),
        returns_tuple=_field(data, "returns_tuple", bool),
        scalars=tuple(map(_scalar, _items(data, "scalars", dict))),
        fixed_sizes={name: _field(data["fixed_sizes"], name, int) for name in _field(data, "fixed_sizes", dict)},
        free_sizes=tuple(map(_free_size, _items(data, "free_sizes", dict))),
        prepare_sizes=_items(data, "prepare_sizes", str),
        faults=tuple(map(_fault, _items(data, "faults", dict))),
        launcher=None if data.get("launcher") is None else _field(data, "launcher", str),
        size_ranges=_size_ranges(_field(data, "size_ranges", dict)) if "size_ranges" in data else {},
        numerics=_field(data, "numerics", str) if "numerics" in data else DEFAULT_NUMERICS,
        architecture_specific="architecture_specific" in data and _field(data, "architecture_specific", bool),
    )
    check(manifest)
    return manifest


def check(manifest: Manifest) -> None:
    """Raises `ValueError` if the manifest's parts do not fit together."""
    if not _C_IDENTIFIER.fullmatch(manifest.symbol):
        raise ValueError(f"the symbol {manifest.symbol!r} is not a C identifier")
    if not manifest.results:
        raise ValueError("it has no result")
    ranks = {tensor.name: len(tensor.shape) for tensor in manifest.inputs}
    for size in manifest.free_sizes:
        if not all(0 <= source.axis < ranks.get(source.input, 0) for source in size.sources):
            raise ValueError(f"the size {size.name!r} is read from an axis that no input has")
    for name, (low, high) in manifest.size_ranges.items():
        if not 0 <= low <= high or all(size.name != name for size in manifest.free_sizes):
            raise ValueError(f"the range of {name!r} is empty, or belongs to no free size")


def _field(data: dict[str, Any], name: str, kind: type[T]) -> T:
    value = data.get(name)
    if not isinstance(value, kind):
        raise ValueError(f"the field {name!r} is missing or has the wrong type")
    return value


def _items(data: dict[str, Any], name: str, *kinds: type) -> tuple[Any, ...]:
    items = tuple(_field(data, name, list))
    if not all(isinstance(item, kinds) for item in items):
        raise ValueError(f"the field {name!r} holds an item of the wrong type")
    return items


def _dtype(data: dict[str, Any]) -> DType:
    name = _field(data, "dtype", str)
    if name not in DTYPES:
        raise ValueError(f"the element type {name!r} is unknown")
    return DTYPES[name]


def _tensor(data: dict[str, Any]) -> Tensor:
    return Tensor(
        _field(data, "name", str), _dtype(data), _items(data, "shape", int, str), _field(data, "constant", bool)
    )


def _scalar(data: dict[str, Any]) -> Scalar:
    default = data.get("default")
    if not isinstance(default, int | float | None):
        default = float(_field(data, "default", str))
    return Scalar(_field(data, "name", str), _dtype(data), default)


def _free_size(data: dict[str, Any]) -> FreeSize:
    sources = tuple(
        SizeSource(_field(source, "input", str), _field(source, "axis", int), _field(source, "offset", int))
        for source in _items(data, "sources", dict)
    )
    return FreeSize(_field(data, "name", str), sources)


def _size_ranges(data: dict[str, Any]) -> dict[str, tuple[int, int]]:
    pairs = {name: _items(data, name, int) for name in data}
    return {name: (low, high) for name, (low, high) in pairs.items()}


def _fault(data: dict[str, Any]) -> Fault:
    kind = data.get("kind")
    if kind not in ("sizes", "index", "limit"):
        raise ValueError(f"the kind of fault {kind!r} is unknown")
    return Fault(kind, _field(data, "message", str), _field(data, "line", int), _field(data, "column", int))
