"""A program that calls a downloaded kernel. The operator's names appear only as keywords, so they shadow nothing."""

from collections.abc import Mapping
from typing import Final

from loopwright_compiler import Problem
from loopwright_runtime.dtypes import DType
from loopwright_runtime.names import in_ascii

_LONGEST_NAME: Final = 60


def file_name(name: str, artifact: str) -> str:
    return f"{in_ascii(name)[:_LONGEST_NAME]}-{artifact[:8]}.lwk"


def usage(problem: Problem, file: str) -> str:
    operator = problem.operator
    arrays = {tensor.name: _array(problem.input_shapes[tensor.name], tensor.dtype) for tensor in operator.inputs}
    scalars = {scalar.name: _scalar(scalar.dtype) for scalar in operator.scalars if scalar.default is None}
    unseen = [each.size.name for each in operator.sizes if each.size.name in problem.ranges and not each.sources]
    values = arrays | scalars | {name: str(problem.largest.sizes[name]) for name in unseen}

    lines = ["import numpy as np", "import loopwright as lw", "", f'kernel = lw.load("{file}")']
    if any(tensor.dtype.name == "bf16" for tensor in operator.inputs):
        lines.insert(0, "import ml_dtypes")
    if problem.constant:
        lines.append("# Constant inputs are repacked once, here.")
        lines += _call("kernel = kernel.bind", {name: values.pop(name) for name in problem.constant})
    lines += [*_call("result = kernel", values), "print(result)", ""]
    return "\n".join(lines)


def _call(head: str, values: Mapping[str, str]) -> list[str]:
    # Python parses this one name as a parameter, and then refuses it as a keyword.
    arguments = (
        f'**{{"{name}": {value}}}' if name == "__debug__" else f"{name}={value}" for name, value in values.items()
    )
    return [f"{head}(", *(f"    {argument}," for argument in arguments), ")"] if values else [f"{head}()"]


def _array(shape: tuple[int, ...], dtype: DType) -> str:
    """Integers may be indices, and 0 is the one that is always in bounds."""
    kind = "ml_dtypes.bfloat16" if dtype.name == "bf16" else f"np.{dtype.numpy.name}"
    return f"np.{'zeros' if dtype.is_integer else 'ones'}({shape}, {kind})"


def _scalar(dtype: DType) -> str:
    return "1.0" if dtype.is_float else "0" if dtype.is_integer else "True"
