"""What `check`, `lower` and `build` work on, and the warnings that all three give."""

import sys
from dataclasses import dataclass
from pathlib import Path

from loopwright._building import pose
from loopwright._cli import files, options, summary
from loopwright._cli.failures import DEFAULT_SCHEDULE, location, printable
from loopwright._targets import Destination
from loopwright_compiler import Problem
from loopwright_compiler.language.tree import Position
from loopwright_compiler.recomputation import find_recomputation
from loopwright_runtime.errors import OperatorError, ScheduleError


@dataclass(frozen=True, slots=True)
class Subject:
    operator_file: Path
    schedule_file: Path | None
    problem: Problem
    given_schedule: str | None
    destination: Destination

    def schedule(self) -> str:
        return self.destination.schedule(self.problem, self.given_schedule)

    def report(self, schedule: str) -> dict[str, object]:
        """Prints the warnings, and returns the fields that each command's JSON document starts with."""
        operator, machine = self.problem.operator, self.destination.machine
        warnings = [_warn(self.operator_file, position, message) for position, message in operator.warnings]
        for found in find_recomputation(self.problem, schedule, machine):
            warning = _warn(self.schedule_file or DEFAULT_SCHEDULE, found.position, found.message)
            warnings.append({**warning, "stage": found.stage, "times": found.times, "assumed": found.assumed})
        return {
            "name": operator.name,
            "operator": operator.id,
            "sizes": summary.sizes(self.problem),
            "constant": self.problem.constant,
            "numerics": self.problem.numerics,
            "target": machine.name,
            "warnings": warnings,
        }


def read(
    operator: Path,
    schedule: Path | None,
    size: list[str] | None,
    constant: list[str] | None,
    target: str,
    numerics: str,
    threads: int | None = None,
) -> Subject:
    sizes, constants = options.sizes(size or ()), options.names(constant or ())
    problem = pose(files.read_text(operator, OperatorError), sizes, constants, options.numerics(numerics))
    text = files.read_text(schedule, ScheduleError) if schedule else None
    return Subject(operator, schedule, problem, text, Destination.named(target, threads))


def _warn(file: Path | str, position: Position | None, message: str) -> dict[str, object]:
    line, column = (position.line, position.column) if position else (None, None)
    print(printable(f"{location(file, line, column)}: warning: {message}"), file=sys.stderr)
    return {"message": message, "file": str(file), "line": line, "column": column}
