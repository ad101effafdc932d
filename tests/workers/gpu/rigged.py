"""The rigged compiler's operator again, as faulty PTX behind a launcher."""

from dataclasses import dataclass, replace

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.host import tuning_target
from loopwright_runtime.manifest import Fault
from tests.workers import rigged, support

SIZE = 1000
ODD = 714

# `prepare` copies W. Each thread of `run` computes one product; the odd one also spins, and does its own thing.
_PTX = """.version 8.0
.target sm_75
.address_size 64
.visible .entry weigh(.param .u64 px, .param .u64 pw, .param .u64 py, .param .u64 pworkspace, .param .u64 precord) {
.reg .pred %p<3>; .reg .b32 %i, %r<4>; .reg .f32 %value, %f<3>; .reg .b64 %x, %w, %y, %workspace, %d<4>, %mine;
ld.param.u64 %x, [px];
ld.param.u64 %w, [pw];
ld.param.u64 %y, [py];
ld.param.u64 %workspace, [pworkspace];
mov.u32 %r0, %ctaid.x;
mov.u32 %r1, %tid.x;
mad.lo.u32 %i, %r0, 250, %r1;
mad.wide.u32 %d0, %i, 4, %x;
mad.wide.u32 %d1, %i, 4, %w;
mad.wide.u32 %mine, %i, 4, %y;
ld.global.f32 %f0, [%d0];
ld.global.f32 %f1, [%d1];
mul.rn.f32 %value, %f0, %f1;
setp.ne.u32 %p0, %i, $ODD;
@%p0 bra store;
mov.u64 %d2, 0;
spin:
add.u64 %d2, %d2, 1;
st.volatile.global.u64 [%workspace+8], %d2;
setp.ne.u64 %p1, %d2, $SPINS;
@%p1 bra spin;
$AFTER
store:
st.global.f32 [%mine], %value;
ret;
}
"""

_LAUNCHER = """
@ptx = constant [$LENGTH x i8] c"$PTX"
@name = constant [6 x i8] c"weigh\\00"
@library = internal global ptr null
@kernel = internal global ptr null
declare i32 @cuLibraryLoadData(ptr, ptr, ptr, ptr, i32, ptr, ptr, i32)
declare i32 @cuLibraryGetKernel(ptr, ptr, ptr)
declare i32 @cuLibraryUnload(ptr)
declare i32 @cuMemcpyDtoDAsync_v2(ptr, ptr, i64, ptr)
declare i32 @cuLaunchKernel(ptr, i32, i32, i32, i32, i32, i32, i32, ptr, ptr, ptr)

define i32 @weigh_load() {
  %known = load ptr, ptr @library
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %new, label %old
old:
  ret i32 0
new:
  %loaded = call i32 @cuLibraryLoadData(ptr @library, ptr @ptx, ptr null, ptr null, i32 0, ptr null, ptr null, i32 0)
  %library = load ptr, ptr @library
  %found = call i32 @cuLibraryGetKernel(ptr @kernel, ptr %library, ptr @name)
  %failed = icmp ne i32 %loaded, 0
  %result = select i1 %failed, i32 %loaded, i32 %found
  %status = sub i32 0, %result
  ret i32 %status
}
define i32 @weigh_unload() {
  %library = load ptr, ptr @library
  %result = call i32 @cuLibraryUnload(ptr %library)
  %status = sub i32 0, %result
  ret i32 %status
}
define i32 @weigh_shapes(ptr %sizes, ptr %dimensions, ptr %details) {
  store <3 x i64> <i64 $N, i64 $N, i64 $N>, ptr %dimensions, align 8
  ret i32 0
}
define i64 @weigh_prepared_bytes(ptr %sizes) {
  ret i64 $BYTES
}
define i64 @weigh_workspace_bytes(ptr %sizes) {
  ret i64 $WORKSPACE
}
define i32 @weigh_prepare(ptr %arguments, ptr %prepared, ptr %workspace, ptr %stream) {
  %place = getelementptr ptr, ptr %arguments, i64 1
  %w = load ptr, ptr %place
  %result = call i32 @cuMemcpyDtoDAsync_v2(ptr %prepared, ptr %w, i64 $BYTES, ptr %stream)
  %status = sub i32 0, %result
  ret i32 %status
}
define i32 @weigh_run(ptr %arguments, ptr %prepared, ptr %workspace, ptr %stream) {
  %y_place = getelementptr ptr, ptr %arguments, i64 2
  %prepared_place = alloca ptr
  store ptr %prepared, ptr %prepared_place
  %workspace_place = alloca ptr
  store ptr %workspace, ptr %workspace_place
  %record_place = getelementptr ptr, ptr %arguments, i64 3
  %one = insertvalue [5 x ptr] poison, ptr %arguments, 0
  %two = insertvalue [5 x ptr] %one, ptr %prepared_place, 1
  %three = insertvalue [5 x ptr] %two, ptr %y_place, 2
  %four = insertvalue [5 x ptr] %three, ptr %workspace_place, 3
  %five = insertvalue [5 x ptr] %four, ptr %record_place, 4
  %places = alloca [5 x ptr]
  store [5 x ptr] %five, ptr %places
  %kernel = load ptr, ptr @kernel
  %result = call i32 @cuLaunchKernel(
    ptr %kernel, i32 4, i32 1, i32 1, i32 250, i32 1, i32 1, i32 $SHARED, ptr %stream, ptr %places, ptr null)
  %status = sub i32 0, %result
  ret i32 %status
}
"""


@dataclass(frozen=True)
class Recipe:
    spins: int = 1
    after: str = ""
    workspace: int = 64
    shared: int = 0


# Each faulty kernel is faster than the slow one, so only its fault keeps it from winning.
RECIPES = {
    "plain": Recipe(spins=0),
    "slow": Recipe(spins=20_000),
    "fast": Recipe(spins=2),
    "wrong_once": Recipe(after="add.rn.f32 %value, %value, 0f3E800000;"),
    "unwritten": Recipe(after="ret;"),
    "trusts_its_workspace": Recipe(after="ld.global.f32 %f2, [%workspace]; add.rn.f32 %value, %value, %f2;"),
    "counts_on_what_follows_its_input": Recipe(
        after="ld.global.f32 %f2, [%x+$BYTES]; fma.rn.f32 %value, %f2, 0f00000000, %value;"
    ),
    # Its last bit, which is within any tolerance, depends on where the result lies.
    "unsteady": Recipe(
        after="""and.b64 %d3, %y, 15; setp.eq.u64 %p2, %d3, 0; @%p2 bra store;
        mov.b32 %r2, %value; xor.b32 %r2, %r2, 1; mov.b32 %value, %r2;"""
    ),
    "past_the_end": Recipe(after="st.global.f32 [%y+$BYTES], %value;"),
    "past_the_workspace": Recipe(after="st.global.f32 [%workspace+64], %value;"),
    "before_its_constants": Recipe(after="st.global.f32 [%w+-4], %value;"),
    "writes_its_input": Recipe(after="st.global.f32 [%d0], %value;"),
    "reports_a_bad_index": Recipe(after="ld.param.u64 %d3, [precord]; mov.u32 %r2, 1; st.global.u32 [%d3], %r2;"),
    "assumes_alignment": Recipe(after="ld.volatile.global.u64 %d3, [%x];"),
    "faults": Recipe(after="mov.u64 %d3, 0; st.global.f32 [%d3], %value;"),
    "hangs": Recipe(spins=0, workspace=128),
    "bad_ptx": Recipe(after="no.such.instruction;"),
    "wants_too_much_memory": Recipe(workspace=1 << 44),
    "wants_too_much_shared_memory": Recipe(shared=1 << 20),
}
_NAMES = (*RECIPES, "illegal")


def schedule(name):
    return "" if name == "plain" else f"outer, inner = Weighed.split(item, {_NAMES.index(name)})\n"


def compile_rigged(problem, text, target):
    (name,) = (name for name in _NAMES if schedule(name) == text)
    if name == "illegal":
        raise ScheduleError("that step cannot take effect", 1, 1)
    recipe = RECIPES[name]
    numbers = {"$SPINS": recipe.spins, "$WORKSPACE": recipe.workspace, "$SHARED": recipe.shared}
    numbers |= {"$ODD": ODD, "$BYTES": 4 * SIZE, "$N": SIZE}
    ptx = rigged.filled(_PTX, {"$AFTER": recipe.after} | numbers)
    embedded = "".join(f"\\{byte:02X}" for byte in (*ptx.encode(), 0))
    launcher = rigged.filled(_LAUNCHER, {"$PTX": embedded, "$LENGTH": len(ptx) + 1} | numbers)
    manifest = replace(rigged.manifest(problem, target.launcher), isa=target.isa.name, launcher=target.launcher.name)
    manifest = replace(manifest, faults=(Fault("index", "X[item] reads outside X", 2, 5),))
    return Artifact(manifest, rigged.assemble(launcher), problem.operator.source, text, ptx)


class Script(rigged.Script):
    schedule = staticmethod(schedule)
    compile = staticmethod(compile_rigged)


class Site(support.Site):
    """Its jobs run on a GPU."""

    def __init__(self, folder, device=None):
        super().__init__(folder)
        self.target = tuning_target("cuda", device=device)
        self.sizes = {"N": SIZE}

    def tune(self, *names, **options):
        return super().tune(script=Script(names), **options)

    def trials(self, job_id):
        return {trial.result.knobs.get("name"): trial.result for trial in self.store.trials.page(job_id).items}
