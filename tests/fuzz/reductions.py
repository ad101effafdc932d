"""Random reductions. `writer` is the operator being written, and `scope` holds the indices of the loops around."""

from tests.fuzz import terms
from tests.fuzz.indices import Extent, Index, distorted, grouped, points, shifted
from tests.fuzz.terms import Term

_WEIGHTS = {"sum": 7, "product": 3, "dot": 2, "reduce": 2}
_WEIGHTS |= dict.fromkeys(["max", "min", "prod", "any", "all", "argmax", "argmin"], 1)
_CUSTOM = {
    "any": (("a + b", "0"), ("max(a, b)", "-inf"), ("min(a, b)", "inf")),
    "int": (("a if a > b else b", "-inf"), ("a ^ b", "0"), ("a | b", "0"), ("a + b + a * b", "0"), ("a + b + 1", "-1")),
}


def single(writer, scope):
    random = writer.random
    (name,) = random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    if name == "dot":
        return _integer_dot(writer, scope)
    inner, clauses = _clauses(writer, scope, 1 if name.startswith("arg") else random.choice([1, 1, 1, 2, 2, 3]))
    if name == "product":
        left, right = terms.number(writer.read(inner)), terms.number(writer.read(inner))
        return Term(f"sum({left} * {right} {clauses})", terms.widest(left, right))
    term = writer.expression(inner, random.choice([0, 0, 1]))
    if name in ("any", "all"):
        return Term(f"{name}({terms.truth(random, term)} {clauses})", "bool")
    term = terms.number(term)
    if name == "prod":
        term = Term(
            f"({term} | 1)" if term.kind == "int" else f"(-1.0 if {term} < 0 else min({term} + 1, 2))", term.kind
        )
    if name != "reduce":
        return Term(f"{name}({term} {clauses})", "int" if name.startswith("arg") else term.kind)
    combine, identity = random.choice(_CUSTOM["any"] + _CUSTOM["int"] if term.kind == "int" else _CUSTOM["any"])
    dtype = random.choice(["i32", "i64"] if term.kind == "int" else ["f32", "f64"])
    init = random.choice(["", ", init=3", None])
    init = f", init={dtype}({writer.read(scope)})" if init is None else init
    return Term(f"reduce(lambda a, b: {combine}, {identity}, ({dtype}({term}) {clauses}){init})", term.kind)


def of_tuples(writer, scope):
    """The text of a reduction with two values, and their kinds."""
    random = writer.random
    inner, clauses = _clauses(writer, scope, random.choice([1, 1, 2]))
    first = terms.number(writer.expression(inner, random.choice([0, 1])))
    if random.random() < 0.4:
        first, second = terms.cast(first, "i32"), Term(f"i32({inner[-1]})", "int")
        combine, identity = "a if a[0] > b[0] or (a[0] == b[0] and a[1] <= b[1]) else b", "(-inf, inf)"
    elif random.random() < 0.3:
        # Dual numbers: each new value needs both of the old ones.
        first, second = Term(f"(i32({first}) | 1)", "int"), terms.cast(writer.read(inner), "i32")
        combine, identity = "(a[0] * b[0], a[0] * b[1] + a[1] * b[0])", "(1, 0)"
    else:
        second = terms.number(writer.read(inner))
        combine, identity = "(a[0] + b[0], max(a[1], b[1]))", "(0, -inf)"
    init = random.choice(["", "", ", init=(3, 1)"])
    text = f"reduce(lambda a, b: {combine}, {identity}, (({first}, {second}) {clauses}){init})"
    return text, [first.kind, second.kind]


def _integer_dot(writer, scope):
    """The form that `tensorize` takes."""
    random = writer.random
    extent = random.choice([Extent.of(2), Extent.of(4), Extent.of(8), None, None])
    loop = Index(_variable(scope), extent or writer.extent(writer.most_points // points(scope)))
    dtypes = random.choice([("i16", "i16"), ("i8", "i8"), ("u8", "i8"), ("i8", "u8"), ("u8", "u8"), ("i16", "u8")])
    reads = []
    for dtype, outer in zip(dtypes, random.sample([scope[:-1], scope[-1:]], 2), strict=True):
        indices = [*outer, loop] if random.random() < 0.7 else [loop, *outer]
        indices = [distorted(random, index) for index in indices]
        shape = [index.extent for index in indices]
        is_input = random.random() < 0.7
        reads.append(
            writer.input(shape, dtype).at(indices) if is_input else f"{dtype}({writer.source(shape).at(indices)})"
        )
    condition = f" if {writer.condition([*scope, loop])}" if random.random() < 0.15 else ""
    return Term(f"sum(i32({reads[0]}) * i32({reads[1]}) for {loop} in range({loop.extent}){condition})", "int")


def _variable(scope):
    return f"k{len(scope)}"


def _clauses(writer, scope, count):
    """The indices in scope inside a generator, and its `for` and `if` clauses."""
    inner, clauses = list(scope), []
    for _ in range(count):
        if clauses and points(inner) * 2 > writer.most_points:
            break
        name = _variable(inner)
        bounds, index = _range(writer, inner, name)
        inner.append(index)
        clauses.append(f"for {name} in range({bounds})")
        if writer.random.random() < 0.15:
            clauses.append(f"if {writer.condition(inner)}")
    return inner, " ".join(clauses)


def _range(writer, scope, name):
    """The arguments of a `range`, and an index made of its variable."""
    random = writer.random
    most = writer.most_points // points(scope)
    extent, form = writer.extent(most), random.randrange(24)
    other = random.choice(scope) if scope else None
    if form < 4:
        start, length = random.choice([-1, 0, 0, 2]), random.choice([2, 3, 3])
        return f"{start}, {start + length}", Index(shifted(name, -start), Extent.of(length))
    if form < 6:
        return f"{random.randint(1, 3)}, {extent}", Index(name, extent)
    if form < 8:
        return f"{random.randint(0, 2)}, {extent}, {random.randint(2, 3)}", Index(name, extent)
    if form < 11 and other and other.extent.value <= 2 * most:
        forms = [f"{other} + 1", f"{other}", f"{other}, {other.extent}", f"{grouped(other)} // 2, {other} + 1"]
        forms.append(f"max({other} - 1, 0), min({other} + 2, {other.extent})")
        return random.choice(forms), Index(name, other.extent)
    if form == 11 and other:
        return f"{other}, {other} + 3", Index(name, other.extent + 2)
    if form == 12 and other and other.extent.value:
        whole, parts, part = grouped(extent), grouped(other.extent), grouped(other)
        return f"{part} * {whole} // {parts}, (({other} + 1) * {whole} + {parts} - 1) // {parts}", Index(name, extent)
    if form in (13, 14):
        stop = writer.index_input(scope, 0, extent.value + (random.random() < 0.2))
        start = writer.index_input(scope, 0, extent.value // 2) if random.random() < 0.4 else 0
        return f"{start}, {random.choice([stop, f'min({stop}, {extent})'])}", Index(name, extent)
    return str(extent), Index(name, extent)
