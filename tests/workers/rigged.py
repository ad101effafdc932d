"""A compiler that builds faulty machine code on demand, and a search that proposes it.

Each schedule is a legal split, whose factor names the kernel that comes out.
"""

import os
import platform
import re
import time
from dataclasses import dataclass, field

from loopwright_compiler import COMPILER_VERSION
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.dtypes import F32
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.jit import llvm
from loopwright_runtime.manifest import Manifest, Tensor
from loopwright_workers.tuning.loop import Toolchain

SOURCE = """
def weigh(X: f32[N], W: f32[N]) -> f32[N]:
    Weighed[item] = X[item] * W[item]
    return Weighed
"""
SIZES = {"N": 50_003}

# `prepare` copies W. `run` spins for a while, computes the product, and then does its own thing.
_PROGRAM = """
define i32 @weigh_shapes(ptr %sizes, ptr %dimensions, ptr %details) {
  store <3 x i64> <i64 $N, i64 $N, i64 $N>, ptr %dimensions, align 8
  ret i32 0
}
define i64 @weigh_prepared_bytes(ptr %sizes) {
  ret i64 $BYTES
}
define i64 @weigh_workspace_bytes(ptr %sizes) {
  ret i64 64
}
define i32 @weigh_prepare(ptr %arguments, ptr %prepared, ptr %workspace, ptr %pool) {
  %place = getelementptr ptr, ptr %arguments, i64 1
  %w = load ptr, ptr %place
  call void @llvm.memcpy.p0.p0.i64(ptr %prepared, ptr %w, i64 $BYTES, i1 false)
  ret i32 0
}
define i32 @weigh_run(ptr %arguments, ptr %prepared, ptr %workspace, ptr %pool) {
entry:
  %slots = load {ptr, ptr, ptr}, ptr %arguments
  %x = extractvalue {ptr, ptr, ptr} %slots, 0
  %y = extractvalue {ptr, ptr, ptr} %slots, 2
  %odd = getelementptr float, ptr %y, i64 $ODD
  %poison = load float, ptr %odd
  %counter = alloca i64
  br label %spin
spin:
  %turn = phi i64 [0, %entry], [%next_turn, %spin]
  store volatile i64 %turn, ptr %counter
  %next_turn = add i64 %turn, 1
  %spun = icmp eq i64 %next_turn, $SPINS
  br i1 %spun, label %body, label %spin
body:
  %i = phi i64 [0, %spin], [%next, %body]
  %x_place = getelementptr float, ptr %x, i64 %i
  %w_place = getelementptr float, ptr %prepared, i64 %i
  %y_place = getelementptr float, ptr %y, i64 %i
  %x_value = load float, ptr %x_place
  %w_value = load float, ptr %w_place
  %value = $OPERATION float %x_value, %w_value
  store float %value, ptr %y_place
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, $N
  br i1 %more, label %body, label %after
after:
  %right = load float, ptr %odd
  $AFTER
  ret i32 0
}
"""


@dataclass(frozen=True)
class Recipe:
    spins: int = 1
    operation: str = "fmul"
    after: str = ""


def _store(base, element):
    return f"%stray = getelementptr float, ptr {base}, i64 {element}\n store volatile float 0.0, ptr %stray"


# Each faulty kernel is faster than the slow one, so only its fault keeps it from winning.
RECIPES = {
    "plain": Recipe(spins=40_000_000),
    "slow": Recipe(spins=8_000_000),
    "slow_twin": Recipe(spins=8_000_000),
    "middling": Recipe(spins=1_500_000),
    "fast": Recipe(),
    "wrong_everywhere": Recipe(operation="fadd"),
    "wrong_once": Recipe(after="%bad = fadd float %right, 0.25\n store float %bad, ptr %odd"),
    "unwritten": Recipe(after="store float %poison, ptr %odd"),
    "past_the_end": Recipe(after=_store("%y", "$N")),
    "before_the_start": Recipe(after=_store("%y", -1)),
    "past_the_workspace": Recipe(after=_store("%workspace", 16)),
    "writes_its_input": Recipe(after=_store("%x", 5)),
    "reads_past_its_input": Recipe(after="%p = getelementptr float, ptr %x, i64 $N\n load volatile float, ptr %p"),
    "reads_before_its_input": Recipe(after="%p = getelementptr float, ptr %x, i64 -1\n load volatile float, ptr %p"),
    "trusts_its_workspace": Recipe(
        after="%zero = load float, ptr %workspace\n %sum = fadd float %right, %zero\n store float %sum, ptr %odd"
    ),
    # Its last bit, which is within any tolerance, depends on where the result lies.
    "unsteady": Recipe(
        after="""%address = ptrtoint ptr %y to i32
        %offset = and i32 %address, 4095
        %moved = icmp ugt i32 %offset, 4
        %flip = zext i1 %moved to i32
        %bits = bitcast float %right to i32
        %other = xor i32 %bits, %flip
        store i32 %other, ptr %odd"""
    ),
    "wrong_on_integers": Recipe(
        after="""%first = load <4 x float>, ptr %x, align 4
        %whole = fptosi <4 x float> %first to <4 x i32>
        %back = sitofp <4 x i32> %whole to <4 x float>
        %same = fcmp oeq <4 x float> %first, %back
        %all = call i1 @llvm.vector.reduce.and.v4i1(<4 x i1> %same)
        %kept = load float, ptr %y
        %result = select i1 %all, float 0.5, float %kept
        store float %result, ptr %y"""
    ),
    "crashes": Recipe(after="call void @llvm.trap()"),
    "hangs": Recipe(spins=0),
}
_COMPILER_FAULTS = ("illegal", "compiler_raises", "compiler_dies", "compiler_hangs")
_NAMES = (*RECIPES, *_COMPILER_FAULTS)


def schedule(name):
    return "" if name == "plain" else f"outer, inner = Weighed.split(item, {_NAMES.index(name)})\n"


def name_of(text):
    """From a schedule under any names."""
    return _NAMES[int(re.search(r"(\d+)\)", text)[1])] if text.strip() else "plain"


def compile_rigged(problem, text, target):
    name = name_of(text)
    print("stray output, which must not reach the protocol", flush=True)
    if name == "illegal":
        raise ScheduleError("that step cannot take effect", 1, 1)
    if name == "compiler_raises":
        raise KeyError("a bug")
    if name == "compiler_dies":
        os.abort()
    if name == "compiler_hangs":
        time.sleep(600)
    return build(problem, name, target)


def build(problem, name, target):
    recipe, size = RECIPES[name], problem.sizes["N"]
    numbers = {"$SPINS": recipe.spins, "$ODD": size * 5 // 7, "$BYTES": 4 * size, "$N": size}
    program = filled(_PROGRAM, {"$AFTER": recipe.after, "$OPERATION": recipe.operation} | numbers)
    return Artifact(manifest(problem, target.isa), assemble(program), problem.operator.source, schedule(name))


def filled(template, values):
    for key, value in values.items():
        template = template.replace(key, str(value))
    return template


def assemble(program):
    machine = llvm().Target.from_triple(f"{platform.machine()}-unknown-linux-gnu")
    return machine.create_target_machine(reloc="pic", codemodel="small").emit_object(llvm().parse_assembly(program))


def manifest(problem, isa):
    size = problem.sizes["N"]
    return Manifest(
        name="weigh",
        operator_id=problem.operator.id,
        symbol="weigh",
        compiler_version=COMPILER_VERSION,
        isa=isa.name,
        features=isa.features,
        threads=1,
        parameters=("X", "W"),
        inputs=(Tensor("X", F32, (size,)), Tensor("W", F32, (size,), constant="W" in problem.constant)),
        results=(Tensor("Weighed", F32, (size,)),),
        returns_tuple=False,
        scalars=(),
        fixed_sizes={"N": size},
        free_sizes=(),
        prepare_sizes=(),
        faults=(),
    )


@dataclass(frozen=True)
class Candidate:
    schedule: str
    knobs: dict


@dataclass
class Script:
    """A search that proposes these kernels, the first of which is the default. If `endless`, it repeats the last."""

    names: tuple
    endless: bool = False
    told: dict = field(default_factory=dict)
    settings: object = None
    experience: object = None
    proposed: int = 0

    schedule = staticmethod(schedule)
    compile = staticmethod(compile_rigged)

    def toolchain(self, lock_folder):
        return Toolchain(self.compile, lambda *_: self.schedule(self.names[0]), self._start, lambda: str(lock_folder))

    def _start(self, problem, target, settings, experience):
        self.settings, self.experience = settings, experience
        return self

    def propose(self):
        if self.proposed >= len(self.names):
            if not self.endless:
                return None
            time.sleep(0.02)
        name = self.names[min(self.proposed, len(self.names) - 1)]
        self.proposed += 1
        return Candidate(self.schedule(name), {"name": name})

    def tell(self, candidate, seconds):
        self.told[candidate.knobs["name"]] = seconds
