"""Random index expressions, each with the extent that it stays inside."""

from dataclasses import dataclass
from math import prod


@dataclass(frozen=True)
class Extent:
    """`base + offset`, where `base` is text in terms of sizes, or empty. `value` is what it comes to in this case."""

    base: str
    offset: int
    value: int

    @staticmethod
    def of(number):
        return Extent("", number, number)

    def __str__(self):
        return shifted(self.base, self.offset) if self.base else str(self.offset)

    def __add__(self, other):
        if isinstance(other, int):
            other = Extent.of(max(other, -self.value))
        base = " + ".join(filter(None, [self.base, other.base]))
        return Extent(base, self.offset + other.offset, self.value + other.value)

    def __mul__(self, factor):
        return Extent(self.base and f"{factor} * {grouped(self.base)}", self.offset * factor, self.value * factor)

    def divided_up(self, divisor):
        value = -(-self.value // divisor)
        return Extent(f"({self + (divisor - 1)}) // {divisor}", 0, value) if self.base else Extent.of(value)


@dataclass(frozen=True)
class Index:
    """`0 <= text < extent`."""

    text: str
    extent: Extent

    def __str__(self):
        return self.text


def grouped(text):
    return f"({text})" if " " in str(text) else str(text)


def shifted(text, offset):
    return f"{text} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else str(text)


def points(indices):
    return prod(max(index.extent.value, 1) for index in indices)


def distorted(random, index):
    """Mostly the index itself; else shifted, strided, repeated, wrapped or reversed."""
    extent, inner, number = index.extent, grouped(index), random.choice([2, 2, 3])
    match random.randrange(22):
        case 0 | 1:
            return Index(shifted(index, number - 1), extent + (number - 1))
        case 2 | 3:
            return Index(shifted(f"{number} * {inner}", random.randrange(number)), extent * number)
        case 4 | 5:
            return Index(f"{inner} // {number}", extent.divided_up(number))
        case 6:
            return Index(f"{inner} % {number}", Extent.of(number))
        case 7:
            return Index(f"{shifted(extent, -1)} - {inner}", extent)
    return index


def combined(random, first, second):
    """A window that slides, perhaps with a stride or a dilation; or two axes made flat."""
    match random.randrange(7):
        case 0:
            return Index(f"2 * {grouped(first)} + {second}", first.extent * 2 + second.extent + -2)
        case 1:
            return Index(f"{first} + 2 * {grouped(second)}", first.extent + second.extent * 2 + -2)
        case 2:
            one, other = first.extent, second.extent
            flat = Extent(f"{grouped(one)} * {grouped(other)}", 0, one.value * other.value)
            return Index(f"{grouped(first)} * {grouped(other)} + {second}", flat)
    return Index(f"{first} + {second}", first.extent + second.extent + -1)


def fresh_indices(random, scope, most_points):
    """Indices for a tensor that is yet to be declared. The innermost variable is nearly always among them."""
    chosen = [index for index in scope if random.random() < (0.95 if index is scope[-1] else 0.8)]
    while len(chosen) > 3 or (len(chosen) > 1 and random.random() < 0.2):
        last = chosen.pop()
        place = random.randrange(len(chosen))
        chosen[place] = combined(random, chosen[place], last)
    if random.random() < 0.2:
        random.shuffle(chosen)
    indices = [distorted(random, index) for index in chosen]
    if len(indices) < 3 and random.random() < 0.05:
        indices.insert(random.randint(0, len(indices)), Index(str(random.randrange(2)), Extent.of(2)))
    while points(indices) > most_points:
        indices.pop(0)
    return indices


def fitted_indices(random, scope, shape):
    """Indices into a shape that is settled, and the conditions under which they are inside it."""
    indices, guards, unused = [], [], list(scope)
    for extent in shape:
        candidates = unused or list(scope) or [Index("0", Extent.of(1))]
        fitting = [index for index in candidates if index.extent.value <= extent.value]
        index = max(fitting, key=lambda index: index.extent.value) if fitting else random.choice(candidates)
        unused = [other for other in unused if other is not index]
        slack = extent.value - index.extent.value
        if slack >= 0 and random.random() < 0.85:
            indices.append(shifted(index, random.randint(0, min(slack, 2))))
            continue
        text = shifted(index, random.choice([0, 0, -1, 1, -2]))
        match random.randrange(4) if extent.value else None:
            case 0:
                indices.append(f"clamp({text}, 0, {extent + -1})")
            case 1:
                indices.append(f"{grouped(text)} % {grouped(extent)}")
            case _:
                indices.append(text)
                guards.append(f"0 <= {text} < {extent}")
    return indices, guards
