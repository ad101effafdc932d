"""Random operators, valid and in bounds by construction.

An operator grows from its results backward: a read chooses its indices first, and then an input or a stage is made with
the shape that they need. A read of an earlier tensor is clamped, wrapped or guarded wherever it might not fit.
"""

from dataclasses import dataclass

from tests.fuzz import reductions, terms
from tests.fuzz.case import Case
from tests.fuzz.indices import Extent, Index, fitted_indices, fresh_indices, points, shifted
from tests.fuzz.terms import FLOATS, INTEGERS, Term, kind_of

_LENGTHS = {(0,): 1, (1,): 4, (2, 3, 4, 5, 5, 6, 7, 8, 9): 45, (11, 13, 16, 17, 19, 32, 35, 67): 20}
"""Groups of lengths for a size, with their weights."""


@dataclass(frozen=True)
class Tensor:
    """An input, or one value of a stage. It may be read from `origin` up to `origin + shape`."""

    name: str
    kind: str
    shape: tuple[Extent, ...]
    origin: int = 0

    def at(self, indices):
        subscript = ", ".join(shifted(index, self.origin) for index in indices)
        return Term(f"{self.name}[{subscript or '()'}]", self.kind)


def random_operator(random):
    """A case without a schedule."""
    return _Writer(random).write()


def _type(dtype, shape):
    return f"{dtype}[{', '.join(map(str, shape)) or '()'}]"


class _Writer:
    def __init__(self, random):
        self.random = random
        self.most_points = random.choice([60, 120, 120, 250, 250, 600])
        self._dtypes = random.choice([("f32",), FLOATS, INTEGERS, ("f32", "i32"), (*FLOATS, *INTEGERS, "bool", "bool")])
        self._stages_left = random.choice([1, 2, 3, 3, 3, 4, 4, 5, 6])
        self._reads_left = 12
        self._names = 0
        self._sizes, self._ranges, self._scalars = {}, {}, {}
        self._inputs, self._stages, self._parameters, self._lines = [], [], [], []

    def write(self):
        random, shape = self.random, []
        for _ in range(random.choice([0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3])):
            shape.insert(0, self.extent(self.most_points // 3 // points([Index("", extent) for extent in shape])))
        results = self._stage(shape)
        while self._stages_left > 0 and self._reads_left > 0:
            # Stages are left over: the results so far become inputs to a later one.
            results = self._stage(shape, after=results) + (results if random.random() < 0.2 else [])
        # No read may leave a result's shape, which rules out the stages that extend an input.
        others = [stage for stage in self._stages if stage not in results and not stage.origin and stage.name[0] != "E"]
        if others and random.random() < 0.12:
            results.insert(random.randint(0, 1), random.choice(others))
        types = [_type(self._result_type(result), result.shape) for result in results]
        parameters = [*self._parameters, *[f"{name}: {dtype}" for name, dtype in self._scalars.items()]]
        parameters += [f"{name}: size" for name in self._sizes]
        lines = [
            f"def fuzzed({', '.join(parameters)}) -> {types[0] if len(types) == 1 else '(' + ', '.join(types) + ')'}:",
            *self._lines,
            f"return {', '.join(result.name for result in results)}",
        ]
        unknown, known = random.choice([0, 0, 0.5, 1]), random.choice([0, 0, 0.5, 1])
        return Case(
            "\n    ".join(lines) + "\n",
            self._sizes,
            symbolic=tuple(name for name in self._sizes if random.random() < unknown),
            constant=tuple(text.partition(":")[0] for text in self._parameters if random.random() < known),
            ranges=self._ranges,
        )

    def _result_type(self, result):
        if result.kind == "float" or self.random.random() < 0.1:
            return self.random.choice(FLOATS)
        return "bool" if result.kind == "bool" else self.random.choice(("i32", "i64", *INTEGERS))

    def _name(self, prefix):
        self._names += 1
        return f"{prefix}{self._names}"

    def extent(self, most):
        """A size, old or new, or a number."""
        random = self.random
        value = random.choice(random.choices(list(_LENGTHS), list(_LENGTHS.values()))[0])
        value = value if value <= most else random.randint(2, max(min(most, 9), 2))
        old = [name for name, size in self._sizes.items() if size <= most]
        if random.random() < 0.12 or len(self._sizes) == 6:
            return Extent.of(value)
        name = random.choice(old) if old and random.random() < 0.25 else "NMKLPQ"[len(self._sizes)]
        return Extent(name, 0, self._sizes.setdefault(name, value))

    def input(self, shape, dtype=None):
        dtype = dtype or self.random.choice(self._dtypes)
        tensor = Tensor(self._name("A"), kind_of(dtype), tuple(shape))
        self._parameters.append(f"{tensor.name}: {_type(dtype, shape)}")
        self._inputs.append(tensor)
        return tensor

    def index_input(self, scope, lowest, highest):
        """A read of a new input, whose values lie between these two."""
        indices = fresh_indices(self.random, scope, self.most_points)
        dtype = self.random.choice(["i32", "i64", "i16"] + ["u8", "u32"] * (lowest >= 0 and highest < 256))
        tensor = self.input([index.extent for index in indices], dtype)
        self._ranges[tensor.name] = (lowest, highest)
        return tensor.at(indices)

    def _stage(self, shape, origin=0, after=()):
        random = self.random
        self._stages_left -= 1
        variables = "ijlm"[: len(shape)]
        scope = [Index(shifted(name, -origin), extent) for name, extent in zip(variables, shape, strict=True)]
        form = random.random()
        if after:
            value = self.expression(scope, 1) if form < 0.6 else self.reduction(scope)
            for earlier in after:
                value = terms.binary(random, self._read_again(scope, earlier), value)
            text, kinds = value.text, [value.kind]
        elif form < 0.3:
            value = reductions.single(self, scope)
            text, kinds = value.text, [value.kind]
        elif form < 0.37:
            text, kinds = reductions.of_tuples(self, scope)
        elif form < 0.42:
            first, second = self.expression(scope, 1), self.expression(scope, 1)
            text, kinds = f"{first}, {second}", [first.kind, second.kind]
            if random.random() < 0.4:
                text = f"({text}) if {self.condition(scope)} else ({second}, {first})"
                kinds = [terms.widest(first, second)] * 2
        else:
            value = self.expression(scope, 2)
            text, kinds = value.text, [value.kind]
        values = [Tensor(self._name("S"), kind, tuple(shape), origin) for kind in kinds]
        subscript = f"[{', '.join(variables)}]" if shape else ""
        self._lines.append(f"{', '.join(value.name + subscript for value in values)} = {text}")
        self._stages += values
        return values

    def reduction(self, scope):
        self._stages_left -= 1
        return reductions.single(self, scope)

    def expression(self, scope, depth):
        random, form = self.random, self.random.random()
        if depth <= 0 or self._reads_left <= 0 or form < 0.12:
            return self.read(scope)
        if form < 0.27:
            return self._stencil(scope)
        if form < 0.37 and self._stages_left > 0 and points(scope) * 2 <= self.most_points:
            return terms.binary(random, self.reduction(scope), self.read(scope))
        first = self.expression(scope, depth - 1)
        if form < 0.57:
            return terms.unary(random, first)
        if form < 0.65:
            return terms.choice(self.condition(scope), first, self.read(scope))
        if form < 0.72:
            return terms.binary(random, terms.number(first), self._parameter(scope))
        return terms.binary(random, first, self.expression(scope, depth - 1))

    def _parameter(self, scope):
        """A scalar, a size or a variable."""
        if self.random.random() < 0.5 and (names := [*map(str, scope), *self._sizes]):
            return Term(f"i32({self.random.choice(names)})", "int")
        name = self._name("s")
        self._scalars[name] = self.random.choice(self._dtypes)
        return Term(name, kind_of(self._scalars[name]))

    def condition(self, scope):
        random = self.random
        if not scope or random.random() < 0.45:
            return terms.truth(random, self.read(scope)).text
        one, other = random.choice(scope), random.choice(scope)
        forms = [f"({one}) % 2 == 0", f"({one}) % 3 != 1", f"{one} >= 2", f"{one} < {one.extent + -1}"]
        if one is not other:
            forms += [f"{one} <= {other}", f"{one} != {other}", f"{one} + {other} < {one.extent}"] * 2
        if random.random() < 0.2:
            return f"({random.choice(forms)} {random.choice(['and', 'or'])} {self.condition(scope)})"
        return random.choice(forms)

    def read(self, scope):
        random = self.random
        self._reads_left -= 1
        if self._stages_left <= 0 or random.random() < 0.15:
            earlier = self._stages * 3 + self._inputs
            if earlier and random.random() < (0.4 if self._reads_left > 0 else 0.9):
                return self._read_again(scope, random.choice(earlier))
        indices = fresh_indices(random, scope, self.most_points)
        if indices and random.random() < 0.06:
            return self._gather(scope, indices)
        if indices and random.random() < 0.06:
            extended = self._extended([index.extent for index in indices])
            return extended.at([shifted(index, random.randint(-3, 3)) for index in indices])
        return self.source([index.extent for index in indices]).at(indices)

    def source(self, shape):
        if self._stages_left > 0 and self.random.random() < 0.75:
            return self.random.choice(self._stage(shape, self.random.choice([0] * 8 + [-1, -2, 3])))
        return self.input(shape)

    def _extended(self, shape):
        source = self.input(shape)
        forms = [f"pad({source.name}, {'True' if source.kind == 'bool' else self.random.randint(0, 2)})"]
        if all(extent.value for extent in shape):
            forms += [f"repeat_edge({source.name})", f"mirror({source.name})"]
        stage = Tensor(self._name("E"), source.kind, source.shape)
        self._lines.append(f"{stage.name} = {self.random.choice(forms)}")
        self._stages.append(stage)
        return stage

    def _read_again(self, scope, tensor):
        indices, guards = fitted_indices(self.random, scope, tensor.shape)
        value = tensor.at(indices)
        return terms.choice(" and ".join(guards), terms.number(value), Term("1", "int")) if guards else value

    def _stencil(self, scope):
        """Neighbouring elements of one tensor, which is larger than its reader, extended, or read under guards."""
        random = self.random
        self._reads_left -= 2
        indices = fresh_indices(random, scope, self.most_points)
        reach = [random.choice([0, 1, 2, 2]) for _ in indices]
        shape, edge = [index.extent for index in indices], random.choice(["larger", "larger", "extended", "guarded"])
        if edge == "larger" or not indices:
            tensor = self.source([extent + more for extent, more in zip(shape, reach, strict=True)])
        else:
            tensor = self._extended(shape) if edge == "extended" else self.source(shape)
        total = None
        for tap in range(random.choice([2, 2, 3])):
            offsets = [[0, more, random.randint(0, more)][tap] - (edge != "larger") for more in reach]
            places = [shifted(index, offset) for index, offset in zip(indices, offsets, strict=True)]
            value = terms.number(tensor.at(places))
            guards = [f"0 <= {p} < {extent}" for p, extent, moved in zip(places, shape, offsets, strict=True) if moved]
            if edge == "guarded" and guards:
                value = terms.choice(" and ".join(guards), value, Term("0", "int"))
            total = Term(f"({total} {random.choice('+-')} {tap + 1} * {value})", value.kind) if total else value
        return total

    def _gather(self, scope, indices):
        """One index comes from an input. It may be out of bounds, and a guard may then keep it from being used."""
        random = self.random
        place, extent = random.randrange(len(indices)), self.extent(9)
        form = random.choice(["good", "good", "bad", "guarded", "masked", "clamped", "wrapped"])
        form = form if extent.value else "guarded"
        lowest, highest = (0, extent.value - 1) if form == "good" else (random.choice([-1, 0]), extent.value)
        text = found = self.index_input(scope, lowest, highest).text
        if form in ("clamped", "wrapped"):
            text = f"clamp({found}, 0, {extent + -1})" if form == "clamped" else f"i32({found}) % {extent}"
        indices[place] = Index(text, extent)
        shape = [index.extent for index in indices]
        value = terms.number((self.source(shape) if random.random() < 0.5 else self.input(shape)).at(indices))
        if form in ("guarded", "masked"):
            guard = f"0 <= {found} < {extent}" if form == "guarded" else self.condition(scope)
            return terms.choice(guard, value, Term("2", "int"))
        return value
