"""Shares a parallel loop's steps among the threads of a pool.

Each slot owns a run of steps, so from call to call a thread finds its data in its own cache. It takes them in chunks,
then takes chunks from the others: a thread that is late or slow costs little.
"""

from collections.abc import Sequence
from typing import Final

from loopwright_compiler.codegen.text import Function, Value, integer

_COUNTER_WORDS: Final = 16
"""Each slot's counter has a pair of cache lines to itself."""

_SHARING: Final = f"""
%job = type {{ ptr, ptr, ptr, i64, i64 }}  ; steps, closure, counters, slots, chunk

define internal void @share(ptr %pool, ptr %steps, ptr %closure, ptr %counters, i64 %most, i64 %start, i64 %stop) #0 {{
entry:
  %job = alloca %job
  %count = sub i64 %stop, %start
  %slots = call i64 @llvm.smin.i64(i64 %count, i64 %most)
  %few = icmp slt i64 %slots, 2
  %no_pool = icmp eq ptr %pool, null
  %alone = or i1 %few, %no_pool
  br i1 %alone, label %directly, label %deal
directly:
  call void %steps(ptr %closure, i64 %start, i64 %stop, i64 0)
  ret void
deal:
  %slot = phi i64 [0, %entry], [%next_slot, %deal]
  %first = phi i64 [%start, %entry], [%end, %deal]
  %next_slot = add i64 %slot, 1
  %dealt = mul i64 %count, %next_slot
  %share = udiv i64 %dealt, %slots
  %end = add i64 %start, %share
  %counter = getelementptr [{_COUNTER_WORDS} x i64], ptr %counters, i64 %slot, i64 0
  %limit = getelementptr i64, ptr %counter, i64 1
  store i64 %first, ptr %counter
  store i64 %end, ptr %limit
  %more = icmp ult i64 %next_slot, %slots
  br i1 %more, label %deal, label %run
run:
  %pieces = mul i64 %slots, 16
  %even = udiv i64 %count, %pieces
  %chunk = call i64 @llvm.smax.i64(i64 %even, i64 1)
  %job.1 = insertvalue %job poison, ptr %steps, 0
  %job.2 = insertvalue %job %job.1, ptr %closure, 1
  %job.3 = insertvalue %job %job.2, ptr %counters, 2
  %job.4 = insertvalue %job %job.3, i64 %slots, 3
  %job.5 = insertvalue %job %job.4, i64 %chunk, 4
  store %job %job.5, ptr %job
  %dispatch = load ptr, ptr %pool
  %slots.32 = trunc i64 %slots to i32
  call void %dispatch(ptr %pool, ptr @task, ptr %job, i32 %slots.32)
  ret void
}}

define internal void @task(ptr %address, i32 %slot.32) #0 {{
entry:
  %job = load %job, ptr %address
  %steps = extractvalue %job %job, 0
  %closure = extractvalue %job %job, 1
  %counters = extractvalue %job %job, 2
  %slots = extractvalue %job %job, 3
  %chunk = extractvalue %job %job, 4
  %slot = zext i32 %slot.32 to i64
  br label %visit
visit:
  %owner = phi i64 [%slot, %entry], [%next_owner, %move_on]
  %counter = getelementptr [{_COUNTER_WORDS} x i64], ptr %counters, i64 %owner, i64 0
  %limit = getelementptr i64, ptr %counter, i64 1
  %end = load i64, ptr %limit
  br label %take
take:
  %first = atomicrmw add ptr %counter, i64 %chunk monotonic
  %any = icmp slt i64 %first, %end
  br i1 %any, label %work, label %move_on
work:
  %wanted = add i64 %first, %chunk
  %last = call i64 @llvm.smin.i64(i64 %wanted, i64 %end)
  call void %steps(ptr %closure, i64 %first, i64 %last, i64 %slot)
  br label %take
move_on:
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %slots
  %next_owner = select i1 %wraps, i64 0, i64 %following
  %done = icmp eq i64 %next_owner, %slot
  br i1 %done, label %finish, label %visit
finish:
  ret void
}}
"""


def run_shared(
    function: Function,
    pool: Value,
    threads: int,
    span: tuple[Value, Value],
    body: str,
    scratch: tuple[Value, Value],
    captured: Sequence[Value],
) -> None:
    """Calls `body(own scratch, *captured, first, stop)` over `span`. `scratch` is its start, and its bytes per slot."""
    module = function.module
    if _SHARING not in module.definitions:
        module.definitions.append(_SHARING)
        module.declarations.update({f"declare i64 @llvm.{name}.i64(i64, i64)": None for name in ("smin", "smax")})
    values = [*scratch, *captured]
    closure = function.stack("i64", len(values))
    for slot, value in enumerate(values):
        function.store(value, function.offset(closure, "i64", slot), 8)

    unpack = Function(module)
    address, first, stop, own = [unpack.parameter(element) for element in ("ptr", "i64", "i64", "i64")]
    start, stride, *rest = [
        unpack.load(v.element, 0, unpack.offset(address, "i64", n), 8) for n, v in enumerate(values)
    ]
    unpack.call(body, [unpack.offset(start, "i8", unpack.binary("mul", stride, own)), *rest, first, stop])
    unpack.do("ret void")
    unpack.define(name := module.fresh_name("unpack"))

    counters = function.stack("i64", _COUNTER_WORDS * threads, 64)
    function.call("@share", [pool, Value("ptr", 0, name), closure, counters, integer(threads), *span])
