"""What a job says about its test inputs."""

import io
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Final

import numpy as np

from loopwright_compiler.language.tree import Operator
from loopwright_compiler.reference import Array, size_value
from loopwright_runtime.dtypes import BF16, DType
from loopwright_runtime.errors import TuningError
from loopwright_runtime.names import as_identifier

MAX_SAMPLE_BYTES: Final = 2 << 30
_LARGEST_FLOATS: Final = {"f16": 65504.0, "bf16": 3.38e38, "f32": 3.4028235e38, "f64": 1.7976931348623157e308}


@dataclass(frozen=True, slots=True)
class Hints:
    """For some inputs and scalars: the lowest and highest value (both included), or the values themselves."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    samples: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Parameter:
    """An input, or a scalar, whose shape is None."""

    name: str
    dtype: DType
    shape: tuple[int, ...] | None


def parameters_of(operator: Operator, sizes: Mapping[str, int]) -> dict[str, Parameter]:
    inputs = [Parameter(t.name, t.dtype, tuple(size_value(d, sizes) for d in t.shape)) for t in operator.inputs]
    scalars = [Parameter(scalar.name, scalar.dtype, None) for scalar in operator.scalars]
    return {parameter.name: parameter for parameter in inputs + scalars}


def all_sizes(operator: Operator, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with the defaults filled in."""
    complete = {p.size.name: p.default for p in operator.sizes if p.default is not None} | dict(sizes)
    if missing := [p.size.name for p in operator.sizes if p.size.name not in complete]:
        raise TuningError(f"test inputs need every size; give {', '.join(missing)}")
    return complete


def load_samples(data: bytes) -> dict[str, Array]:
    """The arrays in the bytes of an `.npz` file, read without pickle. Raises TuningError."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_SAMPLE_BYTES:
                raise TuningError(f"the sample inputs unpack to over {MAX_SAMPLE_BYTES >> 30} GiB; give fewer of them")
            members = {as_identifier(member.removesuffix(".npy")): member for member in archive.namelist()}
            return {
                name: np.lib.format.read_array(archive.open(member), allow_pickle=False)
                for name, member in members.items()
            }
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, MemoryError, RuntimeError) as error:
        raise TuningError(
            f"the sample inputs cannot be read ({error}); save arrays of numbers, as in `numpy.savez(path, X=x)`"
        ) from None


def validate_hints(operator: Operator, sizes: Mapping[str, int], hints: Hints) -> None:
    """Raise TuningError unless the hints fit the operator's names, types and shapes. Cheap: evaluates no stage."""
    settle_hints(operator, sizes, hints)


def settle_hints(operator: Operator, sizes: Mapping[str, int], hints: Hints) -> Hints:
    """Validated hints, whose samples are as a kernel takes them: dense arrays, and Python numbers."""
    parameters = parameters_of(operator, all_sizes(operator, sizes))
    for kind, names in (("range", hints.ranges), ("sample", hints.samples)):
        if strangers := [name for name in names if name not in parameters]:
            raise TuningError(
                f"a {kind} is given for {strangers[0]!r}, which is not an input or a scalar of {operator.name};"
                f" it has {', '.join(parameters) or 'none'}"
            )
    return Hints(
        {name: _settle_range(parameters[name], bounds) for name, bounds in hints.ranges.items()},
        {name: _settle_sample(parameters[name], sample) for name, sample in hints.samples.items()},
    )


def limits_of(dtype: DType) -> tuple[float, float]:
    if dtype.is_float:
        return -_LARGEST_FLOATS[dtype.name], _LARGEST_FLOATS[dtype.name]
    return dtype.lowest, dtype.highest


def _settle_range(parameter: Parameter, bounds: Any) -> tuple[float, float]:
    subject, dtype = f"the range of {parameter.name}", parameter.dtype
    if not isinstance(bounds, tuple | list) or len(bounds) != 2 or not all(isinstance(x, Real) for x in bounds):
        raise TuningError(f"{subject} must be two numbers, the lowest and the highest, not {bounds!r}")
    low, high = bounds
    lowest, highest = limits_of(dtype)
    if not (lowest <= low <= highest and lowest <= high <= highest):
        raise TuningError(f"{subject}, {low} to {high}, must lie within {dtype}: {lowest} to {highest}")
    if low > high:
        raise TuningError(f"{subject}, {low} to {high}, is empty; give the lowest value first")
    if dtype.is_float:
        return float(low), float(high)
    if math.ceil(low) > math.floor(high):
        raise TuningError(f"{subject}, {low} to {high}, holds no value of {dtype}")
    return math.ceil(low), math.floor(high)


def _settle_sample(parameter: Parameter, sample: Any) -> Any:
    subject, dtype = f"the sample of {parameter.name}", parameter.dtype
    try:
        array = np.asarray(sample)
    except ValueError:
        raise TuningError(f"{subject} must be an array of {dtype}") from None
    if dtype == BF16 and array.dtype == np.dtype("V2"):
        array = array.view(dtype.numpy)  # An .npz file keeps the bytes of this type, but not its name.
    if array.shape != (parameter.shape or ()):
        wanted = "be a single number" if parameter.shape is None else f"have shape {parameter.shape} at these sizes"
        raise TuningError(f"{subject} has shape {array.shape}, but must {wanted}")
    if parameter.shape is None:
        number = array.item()
        if dtype.is_float and isinstance(number, int | float):
            return float(number)
        if isinstance(number, int) and dtype.lowest <= number <= dtype.highest:
            return int(number) if dtype.is_integer else bool(number)
        raise TuningError(f"{subject} is {number!r}, which is not a value of {dtype}")
    if not np.can_cast(array.dtype, dtype.numpy, "equiv"):
        raise TuningError(f"{subject} is {array.dtype}, but must be {dtype}; convert it with `astype('{dtype.numpy}')`")
    return np.array(array, dtype.numpy, order="C")
