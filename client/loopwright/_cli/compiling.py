"""`loopwright lower` and `loopwright build`."""

import json
from pathlib import Path

from loopwright._cli import files, summary
from loopwright._cli.failures import UsageError, printable
from loopwright._cli.subject import Subject
from loopwright_compiler import compile_kernel, lower_to_assembly, lower_to_llvm, lower_to_text
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.errors import TargetError


def form(**flags: bool) -> str:
    chosen = [name for name, is_set in flags.items() if is_set]
    if len(chosen) > 1:
        raise UsageError(f"--{' and --'.join(chosen)} ask for different outputs; choose one")
    return chosen[0] if chosen else "nest"


def lower(subject: Subject, form: str, *, as_json: bool) -> None:
    if form in ("llvm", "asm", "ptx"):
        target, schedule = subject.destination.for_code(), subject.schedule()
        if form == "ptx" and not isinstance(target, GpuTarget):
            raise TargetError(f"--ptx is for GPUs, not {target.isa.name}; add a target such as --target cuda:sm_90")
        text = (lower_to_llvm if form == "llvm" else lower_to_assembly)(subject.problem, schedule, target)
    else:
        schedule = subject.schedule()
        text = lower_to_text(subject.problem, schedule, subject.destination.machine, final=form == "final")
    if not as_json:
        print(text, end="", flush=True)
    document = {**subject.report(schedule), "schedule": schedule, "form": form, "text": text}
    if as_json:
        print(json.dumps(document, indent=2))


def build(subject: Subject, out: Path, *, as_json: bool) -> None:
    target, schedule = subject.destination.for_code(), subject.schedule()
    files.check_writable(out, sources=[path for path in (subject.operator_file, subject.schedule_file) if path])
    artifact = compile_kernel(subject.problem, schedule, target)
    artifact.save(out)
    document = subject.report(schedule)
    if as_json:
        saved = {"threads": target.threads, "artifact": artifact.sha256, "path": str(out.absolute())}
        print(json.dumps({**document, "schedule": schedule, **saved}, indent=2))
    else:
        print(summary.title(subject.problem, target))
        print(printable(f"Saved {out} (artifact {artifact.sha256[:12]})"))
