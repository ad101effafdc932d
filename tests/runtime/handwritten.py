"""A kernel written by hand in LLVM IR, so that the runtime is tested apart from the compiler.

def scale(X: f32[M, N], W: f32[N], Ids: i32[M + 1], alpha: f32 = 1.0) -> f32[M, N]:
    assert N != 13
    Y[i, j] = alpha * X[Ids[i], j] * (2 * W[j])

`prepare` doubles W, and `run` shares the rows among its slots. Each row passes through the workspace.
"""

import platform
from functools import cache

import numpy as np

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.dtypes import F32, I32
from loopwright_runtime.host import host_target
from loopwright_runtime.jit import llvm
from loopwright_runtime.manifest import Fault, FreeSize, Manifest, Scalar, SizeSource, Tensor

SLOTS = 4

IR = """
%Slots = type { i64, i64, float, ptr, ptr, ptr, ptr }
%Closure = type { ptr, ptr, ptr, i64, i32 }

define i32 @NAME_shapes(ptr %sizes, ptr %dimensions, ptr %details) {
  %both = load <2 x i64>, ptr %sizes, align 8
  %n = extractelement <2 x i64> %both, i32 1
  %unlucky = icmp eq i64 %n, 13
  br i1 %unlucky, label %fault, label %fine
fault:
  store i64 %n, ptr %details
  ret i32 1
fine:
  %plain = shufflevector <2 x i64> %both, <2 x i64> poison, <6 x i32> <i32 0, i32 1, i32 1, i32 0, i32 0, i32 1>
  %all = add <6 x i64> %plain, <i64 0, i64 0, i64 0, i64 1, i64 0, i64 0>
  store <6 x i64> %all, ptr %dimensions, align 8
  ret i32 0
}

define i64 @NAME_prepared_bytes(ptr %sizes) {
  %place = getelementptr i64, ptr %sizes, i64 1
  %n = load i64, ptr %place
  %bytes = mul i64 %n, 4
  ret i64 %bytes
}

define i64 @NAME_workspace_bytes(ptr %sizes) {
  %row = call i64 @NAME_prepared_bytes(ptr %sizes)
  %bytes = mul i64 %row, 4
  ret i64 %bytes
}

define i32 @NAME_prepare(ptr %arguments, ptr %prepared, ptr %workspace, ptr %pool) {
entry:
  %slots = load %Slots, ptr %arguments
  %n = extractvalue %Slots %slots, 1
  %w = extractvalue %Slots %slots, 4
  br label %test
test:
  %j = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %j, %n
  br i1 %more, label %body, label %done
body:
  %from = getelementptr float, ptr %w, i64 %j
  %to = getelementptr float, ptr %prepared, i64 %j
  %value = load float, ptr %from
  %twice = fadd float %value, %value
  store float %twice, ptr %to
  %next = add i64 %j, 1
  br label %test
done:
  ret i32 0
}

define internal void @task(ptr %closure, i32 %slot) {
entry:
  %fields = load { ptr, ptr, ptr }, ptr %closure
  %arguments = extractvalue { ptr, ptr, ptr } %fields, 0
  %prepared = extractvalue { ptr, ptr, ptr } %fields, 1
  %workspace = extractvalue { ptr, ptr, ptr } %fields, 2
  %counter = getelementptr %Closure, ptr %closure, i32 0, i32 3
  %status = getelementptr %Closure, ptr %closure, i32 0, i32 4
  %slots = load %Slots, ptr %arguments
  %m = extractvalue %Slots %slots, 0
  %n = extractvalue %Slots %slots, 1
  %alpha = extractvalue %Slots %slots, 2
  %x = extractvalue %Slots %slots, 3
  %ids = extractvalue %Slots %slots, 5
  %y = extractvalue %Slots %slots, 6
  %bytes = mul i64 %n, 4
  %wide_slot = sext i32 %slot to i64
  %own = mul i64 %wide_slot, %n
  %scratch = getelementptr float, ptr %workspace, i64 %own
  br label %claim
claim:
  %i = atomicrmw add ptr %counter, i64 1 monotonic
  %rows_left = icmp slt i64 %i, %m
  br i1 %rows_left, label %gather, label %done
gather:
  %id_place = getelementptr i32, ptr %ids, i64 %i
  %id = load i32, ptr %id_place
  %row = sext i32 %id to i64
  %inside = icmp ult i64 %row, %m
  br i1 %inside, label %test, label %fault
test:
  %j = phi i64 [0, %gather], [%next, %body]
  %more = icmp slt i64 %j, %n
  br i1 %more, label %body, label %copy
body:
  %start = mul i64 %row, %n
  %index = add i64 %start, %j
  %x_place = getelementptr float, ptr %x, i64 %index
  %w_place = getelementptr float, ptr %prepared, i64 %j
  %to = getelementptr float, ptr %scratch, i64 %j
  %x_value = load float, ptr %x_place
  %w_value = load float, ptr %w_place
  %scaled = fmul float %alpha, %x_value
  %value = fmul float %scaled, %w_value
  store float %value, ptr %to
  %next = add i64 %j, 1
  br label %test
copy:
  %offset = mul i64 %i, %n
  %y_row = getelementptr float, ptr %y, i64 %offset
  call void @llvm.memcpy.p0.p0.i64(ptr %y_row, ptr %scratch, i64 %bytes, i1 false)
  br label %claim
fault:
  store atomic i32 2, ptr %status monotonic, align 4
  br label %done
done:
  ret void
}

define i32 @NAME_run(ptr %arguments, ptr %prepared, ptr %workspace, ptr %pool) {
  %closure = alloca %Closure
  %a = insertvalue %Closure zeroinitializer, ptr %arguments, 0
  %b = insertvalue %Closure %a, ptr %prepared, 1
  %c = insertvalue %Closure %b, ptr %workspace, 2
  store %Closure %c, ptr %closure
  %alone = icmp eq ptr %pool, null
  br i1 %alone, label %serial, label %parallel
serial:
  call void @task(ptr %closure, i32 0)
  br label %done
parallel:
  %run = load ptr, ptr %pool
  call void %run(ptr %pool, ptr @task, ptr %closure, i32 4)
  br label %done
done:
  %place = getelementptr %Closure, ptr %closure, i32 0, i32 4
  %status = load i32, ptr %place
  ret i32 %status
}
"""


def compile_ir(text):
    module = llvm().parse_assembly(text)
    module.verify()
    target = llvm().Target.from_triple(f"{platform.machine()}-unknown-linux-gnu")
    return target.create_target_machine(reloc="pic", codemodel="small").emit_object(module)


@cache
def scale_artifact(symbol="lw_scale", threads=SLOTS):
    isa = host_target().isa
    manifest = Manifest(
        name="scale",
        operator_id="handwritten",
        symbol=symbol,
        compiler_version="0",
        isa=isa.name,
        features=isa.features,
        threads=threads,
        parameters=("X", "W", "Ids", "alpha"),
        inputs=(Tensor("X", F32, ("M", "N")), Tensor("W", F32, ("N",), constant=True), Tensor("Ids", I32, ("M + 1",))),
        results=(Tensor("Y", F32, ("M", "N")),),
        returns_tuple=False,
        scalars=(Scalar("alpha", F32, 1.0),),
        fixed_sizes={"S": 2},
        free_sizes=(
            FreeSize("M", (SizeSource("X", 0, 0), SizeSource("Ids", 0, 1))),
            FreeSize("N", (SizeSource("X", 1, 0), SizeSource("W", 0, 0))),
        ),
        prepare_sizes=("N",),
        faults=(
            Fault("sizes", "N != 13 fails for N = $0", 2, 5),
            Fault("index", "X[Ids[i], j] is out of bounds", 3, 23),
        ),
    )
    return Artifact(manifest, compile_ir(IR.replace("NAME", symbol)), "def scale(): ...\n", "# by hand\n")


def scale_inputs(m=5, n=7, seed=0):
    random = np.random.default_rng(seed)
    x, w = random.standard_normal((m, n), np.float32), random.standard_normal(n, np.float32)
    return x, w, random.integers(0, max(m, 1), m + 1, np.int32)


def scale(x, w, ids, alpha=1.0):
    return np.float32(alpha) * x[ids[:-1]] * (2 * w)
