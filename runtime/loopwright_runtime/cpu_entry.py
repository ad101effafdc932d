"""The function that a call on a CPU is, written out for one signature.

Python matches arguments to a function's own parameters at no cost, and straight-line code takes half the time of loops
over tables. The text holds only numbers of ours. Users' names go into the finished function, as data.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from string import Template
from types import CodeType, FunctionType
from typing import Any, Final

import numpy as np

from loopwright_runtime import arguments, tensors
from loopwright_runtime.glue import address_to_read
from loopwright_runtime.memory import take_block
from loopwright_runtime.signature import Route

ABSENT: Final = object()
"""The value of a parameter that a call leaves out."""

# NumPy allocates a smaller result sooner than a block is found, and so few vectors lose nothing by their alignment.
_ALIGNED_FROM_BYTES: Final = 4096

_FUNCTION: Final = Template("""\
def call($parameters **others):
    $without_out
    if COMPILER in modules and is_being_compiled():
        return uncompiled(call_unusually, ($values), surplus, others, out)
    if surplus or others $or_missing:
        return call_unusually(($values), surplus, others, out)
    tensors = home
    $read_values
    key = ($key)
    plan = plans.get(key) or new_plan(key)
    plan.calls += 1

    if out is not None:
        ($results), ($result_slots) = take_out(out, plan, ($inputs), ($denses), ($input_slots))
    else:
        ($shapes) = plan.results
        $new_results

    if not plan.is_empty:
        slots = [$slots $result_slots]
        plan.program.run(slots, $prepared)
    return $returned
""")

_READ_INPUT: Final = Template("""
    if slot$slot := address_to_read(value$place, dtype$slot):
        dense$slot = value$place
    else:
        dense$slot, slot$slot, tensors = admit(input$slot, value$place, tensors)
""")

_READ_SCALAR: Final = Template("""
    slot$slot = given$slot if value$place is ABSENT else encode$slot(value$place)
""")

_READ_SIZE: Final = Template("""
    if type(value$place) is not int:
        value$place = None if value$place is ABSENT else as_size(name$place, value$place)
""")

_NEW_RESULT: Final = Template(f"""
        if size$slot < {_ALIGNED_FROM_BYTES}:
            result$slot = empty(shape$slot, dtype$slot)
            slot$slot = address_to_read(result$slot, dtype$slot)
        else:
            owner, offset, slot$slot = take_block(size$slot)
            result$slot = ndarray(shape$slot, dtype$slot, owner, offset)
        if tensors:
            result$slot = tensors.from_array(result$slot)
""")

_COMMON: Final = {
    "__builtins__": __builtins__,
    "ABSENT": ABSENT,
    "COMPILER": tensors.COMPILER,
    "address_to_read": address_to_read,
    "as_size": arguments.as_size,
    "empty": np.empty,
    "is_being_compiled": tensors.is_being_compiled,
    "modules": sys.modules,
    "ndarray": np.ndarray,
    "take_block": take_block,
    "uncompiled": tensors.uncompiled,
}


@dataclass(frozen=True, slots=True)
class Layout:
    """All that the function's text depends on. A place counts its parameters, and pairs are a place and a slot."""

    by_position: int
    by_name_only: int
    required: tuple[int, ...]
    inputs: tuple[tuple[int, int], ...]
    scalars: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]
    result_slots: range
    returns_tuple: bool
    takes_out: bool
    keeps_prepared: bool


def new_function(
    name: str, parameters: Sequence[str], layout: Layout, route: Route, helpers: Mapping[str, Any]
) -> Callable[..., Any]:
    """`helpers` are the names that the text uses and this module lacks."""
    scope = {**_COMMON, **helpers}
    scope |= {f"given{slot}": value for slot, value in enumerate(route.slots)}
    scope |= {f"encode{slot}": encode for _, slot, encode in route.scalars}
    scope |= {f"name{place}": size for place, size in route.sizes}
    for _, slot, dtype, tensor in route.inputs:
        scope |= {f"dtype{slot}": dtype, f"input{slot}": tensor}

    code = _compiled(layout)
    ours = (f"{each}'" if each in parameters else each for each in code.co_varnames[len(parameters) :])
    variables = (*parameters, *ours)
    function = FunctionType(code.replace(co_name=name, co_qualname=name, co_varnames=variables), scope)
    function.__defaults__ = (ABSENT,) * layout.by_position
    function.__kwdefaults__ = {"out": None} | dict.fromkeys(parameters[layout.by_position :], ABSENT)
    return function


def text(layout: Layout) -> str:
    values = [f"value{place}" for place in range(layout.by_position + layout.by_name_only)]
    parameters = [*values[: layout.by_position], "*surplus", *values[layout.by_position :], *["out"] * layout.takes_out]
    input_slots, result_slots = [slot for _, slot in layout.inputs], layout.result_slots
    passed = {slot for _, slot in (*layout.inputs, *layout.scalars)}
    return _FUNCTION.substitute(
        parameters=_each("{}", parameters),
        without_out="" if layout.takes_out else "out = None",
        or_missing="".join(f" or value{place} is ABSENT" for place in layout.required),
        values=_each("{}", values),
        read_values="".join(
            [_READ_INPUT.substitute(place=place, slot=slot) for place, slot in layout.inputs]
            + [_READ_SCALAR.substitute(place=place, slot=slot) for place, slot in layout.scalars]
            + [_READ_SIZE.substitute(place=place) for place in layout.sizes]
        ),
        key=_each("dense{}.shape", input_slots) + _each("name{0}, value{0}", layout.sizes),
        inputs=_each("value{}", (place for place, _ in layout.inputs)),
        denses=_each("dense{}", input_slots),
        input_slots=_each("slot{}", input_slots),
        results=_each("result{}", result_slots),
        result_slots=_each("slot{}", result_slots),
        shapes=_each("(shape{0}, dtype{0}, size{0})", result_slots),
        new_results="".join(_NEW_RESULT.substitute(slot=slot) for slot in result_slots),
        slots=_each("{}", (f"slot{slot}" if slot in passed else f"given{slot}" for slot in range(result_slots.start))),
        prepared="prepared.get(plan.preparation) or prepare(plan, slots)" if layout.keeps_prepared else "None",
        returned=_each("result{}", result_slots) if layout.returns_tuple else f"result{result_slots.start}",
    )


@lru_cache(maxsize=256)
def _compiled(layout: Layout) -> CodeType:
    module = compile(text(layout), "<a kernel's call>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


def _each(pattern: str, items: Iterable[object]) -> str:
    """With a comma after each, which makes a tuple of one too."""
    return "".join(f"{pattern.format(item)}, " for item in items)
