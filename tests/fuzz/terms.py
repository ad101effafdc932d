"""Random arithmetic that keeps values small, and mostly whole."""

from dataclasses import dataclass

FLOATS = ("f32", "f32", "f32", "f32", "f64", "f16", "bf16")
INTEGERS = ("i32", "i32", "i32", "i64", "i8", "u8", "i16", "u16", "u32")

# In these templates, {0} and {1} are operands.
_UNARY = {
    "any": ("({0} + 1)", "({0} * 2)", "(3 - {0})", "(-{0})", "abs({0})", "max({0}, -1)", "clamp({0}, -4, 5)"),
    "int": ("({0} // 2)", "({0} % 5)", "({0} >> 1)", "({0} << 2)", "(~{0})", "({0} & 6)", "({0} ** 2)"),
    "float": ("({0} * 0.5)", "({0} / 4)", "floor({0} / 2)", "ceil({0} / 2)", "round({0} / 2)", "({0} ** 2)"),
    "rounding": (
        *("sqrt(abs({0}))", "rsqrt(abs({0}) + 1)", "exp(-abs({0}))", "log(abs({0}) + 1)", "log1p(abs({0}))"),
        *("tanh({0})", "erf({0})", "sigmoid({0})", "sin({0})", "cos({0})", "({0} / 3)"),
    ),
}
_BINARY = {
    "any": (*["({0} + {1})"] * 4, *["({0} - {1})"] * 3, *["({0} * {1})"] * 2, "min({0}, {1})", "max({0}, {1})"),
    "int": ("({0} ^ {1})", "({0} | {1})", "({0} // {1})", "({0} % {1})", "({0} << ({1} & 3))", "({0} >> {1})"),
    "float": ("({0} / (abs({1}) + 1))", "({0} % (abs({1}) + 2))", "({0} // (abs({1}) + 1))"),
}


@dataclass(frozen=True)
class Term:
    """Text that can stand as an operand. `kind` is "bool", "int" or "float"."""

    text: str
    kind: str

    def __str__(self):
        return self.text


def kind_of(dtype):
    return "bool" if dtype == "bool" else "float" if "f" in dtype else "int"


def widest(*terms):
    return max((term.kind for term in terms), key=["bool", "int", "float"].index)


def cast(term, dtype):
    return Term(f"{dtype}({term})", kind_of(dtype))


def number(term):
    return cast(term, "i32") if term.kind == "bool" else term


def truth(random, term):
    if term.kind == "bool":
        return term
    return Term(f"({term} {random.choice(['<', '<=', '>', '>=', '!=', '!=', '=='])} {random.randint(0, 2)})", "bool")


def unary(random, term):
    if random.random() < 0.2:
        return cast(term, random.choice(FLOATS + INTEGERS))
    if random.random() < 0.05:
        return Term(f"(not {truth(random, term)})", "bool")
    term = number(term)
    family = random.choice(["any", "any", term.kind, "rounding" if term.kind == "float" else "int"])
    return Term(random.choice(_UNARY[family]).format(term), term.kind)


def binary(random, left, right):
    if left.kind == right.kind == "bool":
        return Term(f"({left} {random.choice(['and', 'or', '^', '&', '=='])} {right})", "bool")
    left, right = number(left), number(right)
    kind = widest(left, right)
    return Term(random.choice(_BINARY[kind if random.random() < 0.15 else "any"]).format(left, right), kind)


def choice(condition, then, otherwise):
    return Term(f"({then} if {condition} else {otherwise})", widest(then, otherwise))
