"""Tries steps on a copy of a schedule, so that nothing has changed if they lead nowhere."""

from loopwright_compiler.pipeline.naming import unused_name
from loopwright_compiler.schedule.state import Schedule
from loopwright_compiler.schedule.steps import apply_statement
from loopwright_compiler.schedule.syntax import parse_schedule
from loopwright_runtime.errors import ScheduleError
from loopwright_tuner.structure import Graph


class Rehearsal:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.steps = schedule, list[str]()

    @property
    def graph(self) -> Graph:
        return Graph([plan.stage for plan in self.schedule.plans.values()], self.schedule.pipeline)

    def apply(self, line: str) -> None:
        self.schedule = apply_statement(self.schedule, *parse_schedule(line))
        self.steps.append(line)

    def absorb(self, name: str) -> str:
        """Gives the last of the pointwise stages that follow a reduction, which takes it over."""
        while len(readers := (graph := self.graph).readers(graph.profiles[name])) == 1:
            try:
                self.apply(f"{readers[0].stage.name}.absorb({name})")
            except ScheduleError:  # The step knows best what counts as an epilogue.
                break
            name = readers[0].stage.name
        return name

    def online(self, host: str, top: str) -> Graph | None:
        """The stages as that step would leave them, whatever the length of its blocks. It is not kept."""
        plan, further = self.schedule.plans[host], Rehearsal(self.schedule)
        outer, inner = unused_name("outer", plan.names), unused_name("inner", plan.names)
        try:
            further.apply(f"{outer}, {inner} = {host}.split({plan.reduction_loops[0].label}, 16)")
            further.apply(f"{host}.online({top}, {outer})")
        except ScheduleError:
            return None
        return further.graph
