"""What the fuzzer tries, and what comes of it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """Plain data, enough to repeat a run. `seed` decides the inputs' values and their places in memory."""

    operator: str
    sizes: dict[str, int]
    symbolic: tuple[str, ...] = ()
    """The sizes that only the call shows."""
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The sizes that the kernel serves a range of."""
    constant: tuple[str, ...] = ()
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The least and the greatest value of each input that holds indices."""
    schedule: str = ""
    tuner_seed: int | None = None
    """If set, the tuner writes the schedule, and 0 asks for its first choices."""
    gpu: bool = False
    emulated: bool = False
    """Whether its PTX runs too, on the mock driver."""
    isa: str = "cpu"
    threads: int = 2
    seed: int = 0
    numerics: str = "default"

    @property
    def given_sizes(self):
        return {name: self.spans.get(name, value) for name, value in self.sizes.items() if name not in self.symbolic}

    def __str__(self):
        lines = [f'    operator="""\n{self.operator}""",', f'    schedule="""\n{self.schedule}""",']
        defaults = vars(Case("", None))
        for name, value in vars(self).items():
            if name not in ("operator", "schedule") and value != defaults[name]:
                lines.append(f"    {name}={value!r},")
        return "\n".join(["Case(", *lines, ")"])


@dataclass(frozen=True)
class Failure:
    """Failures with one `cause` probably come from one fault. `detail` is what this case said."""

    cause: str
    detail: str


@dataclass(frozen=True)
class Coverage:
    """What an accepted schedule exercised."""

    steps: int
    stages: int
    is_irregular: bool
    """A size is symbolic, or a factor does not divide its loop."""
    pairs: frozenset[tuple[str, str]]


@dataclass
class Outcome:
    case: Case | None
    failure: Failure | None = None
    refusal: str | None = None
    coverage: Coverage | None = None
    notes: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)
    """Processor time, by phase."""
