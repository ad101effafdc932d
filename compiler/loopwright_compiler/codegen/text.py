"""Writes LLVM IR as text, which is many times quicker than building it from objects.

Every name in it is a number of ours: nothing that a user wrote reaches the IR.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final, NamedTuple

import numpy as np

from loopwright_runtime.dtypes import BF16, BOOL, F16, DType
from loopwright_runtime.target import InstructionSet

_FLOATS: Final = {16: "half", 32: "float", 64: "double"}
_SUFFIXES: Final = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
_REGISTERS: Final = {
    "i1": "b",
    "float": "f",
    "i32": "r",
    "i64": "l",
    "ptr": "l",
    "ptr addrspace(1)": "l",
    "ptr addrspace(3)": "r",
}


class Value(NamedTuple):
    """A scalar if `lanes` is 0."""

    element: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{_SUFFIXES.get(self.element, self.element)}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def element_type(dtype: DType) -> str:
    """bf16 is carried as its bits."""
    return "i1" if dtype is BOOL else _FLOATS[dtype.bits] if dtype.is_float and dtype is not BF16 else f"i{dtype.bits}"


def memory_type(dtype: DType) -> str:
    return "i8" if dtype is BOOL else element_type(dtype)


def literal(value: float, dtype: DType) -> str:
    if dtype is F16 or dtype is BF16:
        bits = int(np.asarray(value, dtype.numpy).view(np.uint16))
        return f"0xH{bits:04X}" if dtype is F16 else str(bits - (bits >> 15 << 16))
    if dtype.is_float:
        return "0x" + struct.pack(">d", value).hex()
    return (
        str(bool(value)).lower()
        if dtype is BOOL
        else str((int(value) + (1 << dtype.bits - 1)) % (1 << dtype.bits) - (1 << dtype.bits - 1))
    )


def filled(element: str, lanes: int, text: object) -> Value:
    return Value(element, lanes, f"splat ({element} {text})" if lanes else str(text))


def like(model: Value, text: object) -> Value:
    return filled(model.element, model.lanes, text)


def vector(element: str, texts: Sequence[object]) -> Value:
    return Value(element, len(texts), f"<{', '.join([f'{element} {text}' for text in texts])}>")


def integer(number: int, element: str = "i64") -> Value:
    return Value(element, 0, str(number))


class Module:
    def __init__(self) -> None:
        self.declarations: dict[str, None] = {}
        self.definitions: list[str] = []
        self._functions = 0

    def fresh_name(self, role: str) -> str:
        self._functions += 1
        return f"@{role}.{self._functions}"


class Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self._parameters: list[str] = []
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self.block = "entry"

    def _name(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, result: str = "void", *, exported: bool = False) -> None:
        self.define_as(f"{'dso_local' if exported else 'internal'} {result} {name}", "#0")

    def define_as(self, prefix: str, attributes: str) -> None:
        head = f"define {prefix}({', '.join(self._parameters)}) {attributes} {{"
        self.module.definitions.append("\n".join([head, "entry:", *self._slots, *self._lines, "}"]))

    def parameter(self, element: str, attributes: str = "") -> Value:
        value = Value(element, 0, self._name())
        self._parameters.append(f"{element} {attributes} {value.name}")
        return value

    def stack(self, element: str, count: int = 1, alignment: int = 8) -> Value:
        name = self._name()
        self._slots.append(f"  {name} = alloca [{count} x {element}], align {alignment}")
        return Value("ptr", 0, name)

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def let(self, element: str, lanes: int, instruction: str) -> Value:
        name = self._name()
        self._lines.append(f"  {name} = {instruction}")
        return Value(element, lanes, name)

    def binary(self, opcode: str, left: Value, right: Value | int) -> Value:
        other = like(left, right) if isinstance(right, int) else right
        return self.let(left.element, left.lanes, f"{opcode} {left}, {other.name}")

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        other = like(left, right) if isinstance(right, int) else right
        return self.let("i1", left.lanes, f"{predicate} {left}, {other.name}")

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        return self.let(then.element, then.lanes, f"select {condition}, {then}, {otherwise}")

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        return self.let(element, value.lanes, f"{opcode} {value} to {vector_type(element, value.lanes)}")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return filled(value.element, lanes, value.name)
        first = self.let(value.element, 1, f"insertelement <1 x {value.element}> poison, {value}, i32 0")
        return self.shuffle(first, [0] * lanes)

    def shuffle(self, first: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        other = second or Value(first.element, first.lanes, "poison")
        return self.let(first.element, len(picks), f"shufflevector {first}, {other}, {vector('i32', picks)}")

    def offset(self, pointer: Value, element: str, count: Value | int) -> Value:
        if count == 0:
            return pointer
        steps = integer(count) if isinstance(count, int) else count
        return self.let(pointer.element, steps.lanes, f"getelementptr {element}, {pointer}, {steps}")

    def load(self, element: str, lanes: int, pointer: Value, alignment: int) -> Value:
        return self.let(element, lanes, f"load {vector_type(element, lanes)}, {pointer}, align {alignment}")

    def store(self, value: Value, pointer: Value, alignment: int) -> None:
        self.do(f"store {value}, {pointer}, align {alignment}")

    def call(self, function: str, arguments: Iterable[Value]) -> None:
        self.do(f"call void {function}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, result: Value | None, *arguments: Value) -> Value:
        """`result` lends only its type."""
        returned = result.type if result else "void"
        self.module.declarations[f"declare {returned} @llvm.{name}({', '.join([a.type for a in arguments])})"] = None
        instruction = f"call {returned} @llvm.{name}({', '.join(map(str, arguments))})"
        if result is None:
            self.do(instruction)
            return Value("void", 0, "")
        return self.let(result.element, result.lanes, instruction)

    def assembly(
        self, text: str, *inputs: Value, results: Sequence[str] = (), updated: Sequence[Value] = ()
    ) -> list[Value]:
        """Inline PTX, which stays in order with all else that has an effect, and which the whole warp runs together.

        Its operands count from `$0`: new `results` of these types or else registers that are `updated`, then `inputs`.
        """
        elements = results or [value.element for value in updated]
        constraints = [f"={_REGISTERS[element]}" for element in elements] + [_REGISTERS[v.element] for v in inputs]
        constraints += [*map(str, range(len(updated))), "~{memory}"]
        kind = f"{{{', '.join(elements)}}}" if len(elements) > 1 else elements[0] if elements else "void"
        arguments = ", ".join(map(str, (*inputs, *updated)))
        call = f'call {kind} asm sideeffect "{text}", "{",".join(constraints)}"({arguments}) convergent'
        if elements:
            return self.fields(self.let(kind, 0, call), elements)
        self.do(call)
        return []

    def opaque(self, value: Value) -> Value:
        """The same value of a GPU's, which LLVM can move about but not see into."""
        return self.let(value.element, 0, f'call {value.element} asm "", "={_REGISTERS[value.element]},0"({value})')

    def fields(self, record: Value, elements: Sequence[str]) -> list[Value]:
        """What a call has returned. A single result is no record."""
        if len(elements) == 1:
            return [record]
        return [self.let(element, 0, f"extractvalue {record}, {n}") for n, element in enumerate(elements)]

    def pinned(self, value: Value, isa: InstructionSet) -> Value:
        """The same vector, through an empty instruction that nothing can be scheduled across."""
        kind = "w" if "neon" in isa.features else "v" if "avx512f" in isa.features else "x"
        return self.let(value.element, value.lanes, f'call {value.type} asm sideeffect "", "={kind},0"({value})')

    def label(self) -> str:
        return self._name("b")

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        self.do(f"br {condition}, label %{then}, label %{otherwise}")

    def jump(self, label: str) -> str:
        """Returns the block that it leaves."""
        self.do(f"br label %{label}")
        return self.block

    @contextmanager
    def loop(self, start: Value, stop: Value, prologue: Callable[[], None]) -> Iterator[Value]:
        """The prologue runs once, if the loop has a step."""
        entry, body, latch, after = self.label(), self.label(), self.label(), self.label()
        self.branch(self.compare("icmp slt", start, stop), entry, after)
        self.begin(entry)
        prologue()
        following, before = self._name(), self.jump(body)
        self.begin(body)
        counter = self.let(start.element, 0, f"phi {start.element} [{start.name}, %{before}], [{following}, %{latch}]")
        yield counter
        self.jump(latch)
        self.begin(latch)
        self.do(f"{following} = add nsw {counter}, 1")
        self.branch(self.compare("icmp ne", counter._replace(name=following), stop), body, after)
        self.begin(after)
