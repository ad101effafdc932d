"""Arguments on which errors show: mostly small whole numbers, whose sums are exact in any order."""

import zlib

import numpy as np

from loopwright_compiler.reference import size_value


def arguments_for(case, operator):
    """An input's values depend on its name and not on its place, so they survive the removal of another."""
    arguments = {}
    for tensor in operator.inputs:
        shape = tuple(size_value(extent, case.sizes) for extent in tensor.shape)
        arguments[tensor.name] = _values(case, tensor.name, tensor.dtype, shape)
    for scalar in operator.scalars:
        arguments[scalar.name] = _values(case, scalar.name, scalar.dtype, ()).item()
    return arguments


def rough_arguments_for(case, operator):
    """Floats on which every rounding shows, and zeros of both signs."""
    random, arguments = np.random.default_rng(case.seed), arguments_for(case, operator)
    for tensor in operator.inputs:
        if tensor.dtype.is_float:
            shape = arguments[tensor.name].shape
            values = random.standard_normal(shape) * 3 * (random.random(shape) < 0.8)
            arguments[tensor.name] = np.asarray(values).astype(tensor.dtype.numpy)
    return arguments


def _values(case, name, dtype, shape):
    random = np.random.default_rng([case.seed, zlib.crc32(name.encode())])
    style = random.random()
    lowest, highest = case.ranges.get(name, (-5, 7))
    if dtype.is_integer and dtype.bits < 32 and name not in case.ranges and style < 0.3:
        lowest, highest = dtype.lowest, dtype.highest
    if not dtype.is_float:
        lowest, highest = max(lowest, dtype.lowest), min(highest, dtype.highest)
    values = random.integers(lowest, highest, shape, endpoint=True)
    if dtype.is_float and style < 0.1:
        values = values + random.random(shape)
    elif dtype.is_float and style < (0.4 if case.emulated else 0.2) and shape:
        # Many in a large tensor would leave no long sum finite.
        share = min(0.06, 3 / max(values.size, 1))
        values = np.where(random.random(shape) < share, random.choice([np.nan, np.nan, np.inf, -np.inf], shape), values)
    return np.asarray(values).astype(dtype.numpy)
