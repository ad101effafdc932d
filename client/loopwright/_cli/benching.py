"""`loopwright bench`."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loopwright._cli import hints, summary
from loopwright._cli.entrants import Entrant
from loopwright._cli.failures import FAILED, printable
from loopwright_runtime.host import usable_threads
from loopwright_workers.outcomes import Failure
from loopwright_workers.trials.comparing import compare


def run(
    entrants: Sequence[Entrant],
    seconds_each: float,
    ranges: Mapping[str, tuple[float, float]],
    inputs: Path | None,
    *,
    as_json: bool,
) -> None:
    heats = [(heat, hints.read(heat[0].task.problem, ranges, inputs)) for heat in _heats(entrants)]
    items: list[dict[str, Any]] = []
    for heat, heats_hints in heats:
        results = compare(heat[0].task, [entrant.artifact for entrant in heat], heats_hints, seconds_each)
        rows = [_item(entrant, result, results[0]) for entrant, result in zip(heat, results, strict=True)]
        if not as_json:
            print("\n" * bool(items) + printable(_table(heat[0], rows)), flush=True)
        items += rows
    if as_json:
        print(json.dumps({"items": items}, indent=2))
    if any(item["error"] for item in items):
        sys.exit(FAILED)


def _heats(entrants: Sequence[Entrant]) -> list[list[Entrant]]:
    """Those that can take the same inputs, on the same device."""
    heats: dict[object, list[Entrant]] = {}
    for entrant in entrants:
        manifest, sizes = entrant.artifact.manifest, frozenset(entrant.task.problem.sizes.items())
        heats.setdefault((manifest.operator_id, manifest.parameters, sizes, manifest.is_gpu), []).append(entrant)
    return list(heats.values())


def _item(entrant: Entrant, result: float | Failure, first: float | Failure) -> dict[str, Any]:
    manifest, problem = entrant.artifact.manifest, entrant.task.problem
    seconds = result if isinstance(result, float) else None
    return {
        "label": entrant.label,
        "name": manifest.name,
        "operator": manifest.operator_id,
        "artifact": entrant.artifact.sha256,
        "sizes": summary.sizes(problem),
        "target": manifest.isa,
        "chip": entrant.task.target.chip,
        "threads": min(manifest.threads, usable_threads()),
        "seconds": seconds,
        "gflop_per_second": seconds and summary.billions_per_second(problem.operations, seconds),
        "gb_per_second": seconds and summary.billions_per_second(problem.bytes_moved, seconds),
        "speedup": first / seconds if seconds and isinstance(first, float) else None,
        "error": None if isinstance(result, float) else f"{result.name.replace('_', ' ')}: {result.detail}",
    }


def _table(first: Entrant, rows: Sequence[Mapping[str, Any]]) -> str:
    problem, width = first.task.problem, max(len(row["label"]) for row in rows)
    sizes = "".join(f" {name}={value}" for name, value in problem.given_sizes.items())
    lines = [f"{problem.operator.name}{sizes} on {first.task.target.chip}"]
    for row in rows:
        line = f"  {row['label']:<{width}}  "
        if row["error"]:
            lines.append(line + row["error"])
            continue
        line += f"{summary.duration(row['seconds']):>9}  "
        line += summary.rate(problem.operations, problem.bytes_moved, row["seconds"])
        if len(rows) > 1 and row["speedup"]:
            line += f"  {row['speedup']:6.2f}x"
        threads = "" if first.task.is_for_gpu else f", {summary.count(row['threads'], 'thread')}"
        lines.append(f"{line}  {row['target']}{threads}")
    return "\n".join(lines)
