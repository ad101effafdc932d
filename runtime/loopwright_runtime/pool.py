"""The process's thread pool. The pool itself is native code, in `pool.ll`; this module builds and configures it."""

import ctypes
import os
import platform
import signal
from dataclasses import dataclass
from typing import Final

from loopwright_runtime import openmp
from loopwright_runtime.host import MAX_THREADS, usable_threads
from loopwright_runtime.jit import LIBC, Library, assemble

# A worker spins long enough to catch the next of a run of calls, and then leaves the core to others.
_WORKER_SPIN_NANOSECONDS: Final = 100_000
# The caller has nothing else to do, and being woken would add to every call's time.
_CALLER_SPIN_NANOSECONDS: Final = 1_000_000
_STACK_BYTES: Final = 8 << 20
# These belong to the thread that caused them. Blocked, they would kill the process behind a crash handler's back.
_FAULT_SIGNALS: Final = (signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


@dataclass(frozen=True, slots=True)
class _Machine:
    sys_futex: int
    functions: str


_MACHINES: Final = {
    "x86_64": _Machine(
        sys_futex=202,
        functions="""
            define internal void @pause() nounwind {
              call void @llvm.x86.sse2.pause()
              ret void
            }
            define internal i64 @get_float_mode() nounwind {
              %register = alloca i32
              call void @llvm.x86.sse.stmxcsr(ptr %register)
              %bits = load i32, ptr %register
              %mode = zext i32 %bits to i64
              ret i64 %mode
            }
            define internal void @set_float_mode(i64 %mode) nounwind {
              %register = alloca i64
              store i64 %mode, ptr %register
              call void @llvm.x86.sse.ldmxcsr(ptr %register)
              ret void
            }""",
    ),
    "aarch64": _Machine(
        sys_futex=98,
        functions="""
            define internal void @pause() nounwind {
              call void @llvm.aarch64.isb(i32 15)   ; `yield` does nothing on most cores.
              ret void
            }
            define internal i64 @get_float_mode() nounwind {
              %mode = call i64 @llvm.aarch64.get.fpcr()
              ret i64 %mode
            }
            define internal void @set_float_mode(i64 %mode) nounwind {
              call void @llvm.aarch64.set.fpcr(i64 %mode)
              ret void
            }""",
    ),
}

_EXPORTS: Final = (
    "pool",
    "thread_limit",
    "thread_attributes",
    "blocked_signals",
    "team",
    "thread_without_team",
    "forget_workers",
)
_IMPORTS: Final = (
    "clock_gettime",
    "pthread_create",
    "pthread_self",
    "pthread_setaffinity_np",
    "pthread_sigmask",
    "sched_getaffinity",
    "sched_getcpu",
    "syscall",
)

_pools: Final[list[Library]] = []


def shared_pool() -> int:
    """The address of the process's `lw_pool`, with its thread limit brought up to date. Threads start when needed."""
    if not _pools:
        _pools.append(_new_pool())  # If two threads race here, both use the first, and the other never starts a thread.
    ctypes.c_int32.from_address(_pools[0].address("thread_limit")).value = usable_threads()
    return _pools[0].address("pool")


def join_pytorch() -> None:
    """Run the pool's jobs on PyTorch's threads from now on. Both the pool and PyTorch must be loaded."""
    if functions := openmp.team_functions():
        ctypes.c_uint64.from_address(_pools[0].address("thread_without_team")).value = openmp.THREAD_WITHOUT_TEAM
        team = (ctypes.c_void_p * len(functions)).from_address(_pools[0].address("team"))
        for index in reversed(range(len(functions))):
            team[index] = functions[index]


def compile_pool(machine: str) -> bytes:
    return assemble(
        "pool.ll",
        machine,
        max_threads=MAX_THREADS,
        worker_spin_nanoseconds=_WORKER_SPIN_NANOSECONDS,
        caller_spin_nanoseconds=_CALLER_SPIN_NANOSECONDS,
        sig_setmask=signal.SIG_SETMASK.value,
        sys_futex=_MACHINES[machine].sys_futex,
        machine_functions=_MACHINES[machine].functions,
    )


def _new_pool() -> Library:
    library = Library(compile_pool(platform.machine()), _EXPORTS, _IMPORTS)
    library.keep_for_good()

    attributes = ctypes.c_void_p(library.address("thread_attributes"))
    LIBC.pthread_attr_init(attributes)
    LIBC.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    signals = ctypes.c_void_p(library.address("blocked_signals"))
    LIBC.sigfillset(signals)
    for number in _FAULT_SIGNALS:
        LIBC.sigdelset(signals, number.value)
    os.register_at_fork(after_in_child=ctypes.CFUNCTYPE(None)(library.address("forget_workers")))
    return library
