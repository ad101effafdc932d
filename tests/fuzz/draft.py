"""A schedule's text while it grows, beside the state that it leads to."""

from math import prod

from loopwright_compiler.ir.expr import Const
from loopwright_compiler.lower.gpu.threads import Threads
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.lower.sites import Sites
from loopwright_compiler.schedule.state import Schedule, Split
from loopwright_compiler.schedule.steps import apply_schedule, apply_statement
from loopwright_compiler.schedule.syntax import parse_schedule


class Draft:
    def __init__(self, pipeline, random, gpu):
        self.random, self.gpu = random, gpu
        self.schedule = Schedule.plain(pipeline)
        self.lines = []
        self._names = 0

    def __getitem__(self, stage):
        return self.schedule.plans[stage]

    def step(self, stage, step, *arguments, gives="", **keywords):
        """Applies a step, and returns the names on its left: one for each letter in `gives`."""
        names = [f"{letter}{self._names + number}" for number, letter in enumerate(gives, 1)]
        self._names += len(names)
        call = ", ".join([*map(str, arguments), *[f"{name}={value}" for name, value in keywords.items()]])
        if step.endswith("axes"):
            line = f"{', '.join(names)}, = {stage}.{step}"
        else:
            line = f"{', '.join(names)}{' = ' * bool(names)}{stage}.{step}({call})"
        self.lines.append(line)
        self.schedule = apply_statement(self.schedule, parse_schedule(line)[0])
        return names[0] if len(names) == 1 else names

    def sites(self):
        """Raises ScheduleError if the stages' places do not fit together."""
        sites = Sites(self.schedule)
        Threads(sites, Machine("any", 32, self.gpu))
        return sites

    def is_sound(self):
        """Whether the compiler gets through the text so far without any exception."""
        try:
            self.schedule = apply_schedule(self.schedule.pipeline, "\n".join(self.lines))
            self.sites()
        except Exception:
            return False
        return True

    def latest_stages(self):
        """The stage of the last step, and those that it reads. Without one, all stages."""
        plans = self.schedule.plans
        last = plans.get(parse_schedule(self.lines[-1])[0].stage.text) if self.lines else None
        if last is None:
            return list(plans)
        return [name for name, plan in plans.items() if plan is last or last.stage.reads & {*plan.stage.buffers}]

    def name(self, stage, loop):
        return next(name for name, named in reversed(self[stage].names.items()) if named is loop)

    def loops(self, stage, *, reducing=None, free=False):
        """The names of a stage's loops, outermost first. `free` ones have no mark yet."""
        plan = self[stage]
        return [
            self.name(stage, loop)
            for loop in plan.loops
            if reducing in (None, loop in plan.reducing) and not (free and loop in plan.marks)
        ]

    def length(self, stage, name):
        return lengths(self[stage]).get(self[stage].names[name])


def lengths(plan):
    """The most steps of each loop that a stage has or had, where that is a constant."""
    stage = plan.stage
    extents = [*[span.extent for span in stage.domain], *(stage.reduction.extents if stage.reduction else ())]
    known = {
        loop: max(extent.value, 0)
        for loop, extent in zip((*stage.axes, *stage.reduction_variables), extents, strict=False)
        if isinstance(extent, Const)
    }
    for relation in plan.relations:
        if isinstance(relation, Split):
            given, other = relation.products if relation.nparts else reversed(relation.products)
            known[given] = relation.factor
            if relation.whole in known:
                known[other] = -(-known[relation.whole] // relation.factor)
        elif all(part in known for part in relation.parts):
            known[relation.fused] = prod(known[part] for part in relation.parts)
    return known
