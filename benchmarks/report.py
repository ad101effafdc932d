"""The results as Markdown."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Final

from benchmarks.results import EARLY_SECONDS, Results, Row, Setting
from benchmarks.suite import all_cases

LIBRARIES: Final = ("PyTorch", "torch.compile", "ONNX Runtime", "NumPy")

_NO_VENDOR_KERNEL: Final = ("adaptive_pool", "argmax", "resample")

# Ratios to the best peer, recorded once on two cores of a Zen 3, with results allocated beforehand: TVM 0.27's
# MetaSchedule after 64 to 192 trials (72 to 394 s), and Halide 21's Adams2019.
_RECORDED: Final[Mapping[str, Mapping[str, float]]] = {
    "matmul": {"TVM": 0.54},
    "conv_relu": {"TVM": 0.85},
    "depthwise": {"TVM": 0.43},
    "softmax": {"TVM": 0.18},
    "adaptive_pool": {"Halide": 1.0},
    "argmax": {"TVM": 5.0, "Halide": 2.6},
    "resample": {"Halide": 8.8},
}


def in_order(results: Results) -> dict[str, Row]:
    """The suite's order, whatever that of the run's parts."""
    return {
        name: results.rows[name] for name in [*all_cases(results.setting.target), *results.rows] if name in results.rows
    }


def describe(setting: Setting) -> str:
    threads = f", {setting.threads} threads" if setting.target == "cpu" else ""
    tuning = "no tuning" if setting.budget is None else f"up to {setting.budget:g} s of tuning for each case"
    return f"{setting.device}{threads}, {tuning}{'' if setting.compiled else ', without torch.compile'}"


def progress(name: str, row: Row) -> str:
    kind, share = row.limit
    default = f"; default {row.share('default'):.2f} of it" if row.ours["default"] != row.ours["final"] else ""
    return (
        f"{name}: {row.ratio:.2f}x; {_ms(row.seconds)} ms against {_ms(row.peer_seconds)} ms of {row.best_peer};"
        f" {share:.0%} of {kind}{default}"
    )


def markdown(results: Results) -> str:
    rows, setting = in_order(results), results.setting
    versions = ", ".join(f"{name} {version}" for name, version in setting.versions.items())
    notes = [f"- `{name}`, {peer}: {why}" for name, row in rows.items() for peer, why in row.left_out.items()]
    parts = [
        f"{describe(setting)}; {versions}. Times are in milliseconds.",
        _table(_speeds(name, row, setting.target) for name, row in rows.items()),
        _table(_tuning(name, row) for name, row in rows.items()),
        _means(rows, setting.target),
        "\n".join(_totals(results)),
        "\n".join(["Left out of the races:", "", *notes]) if notes else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _speeds(name: str, row: Row, target: str) -> dict[str, str]:
    def best_of(library: str) -> float | None:
        ways = [times for peer, times in row.peers.items() if peer.partition(" (")[0] == library]
        return min(map(statistics.median, ways), default=None)

    kind, share = row.limit
    tvm = row.share("tvm")
    recorded = _RECORDED.get(name, {}) if target == "cpu" else {}
    return {
        "Case": f"`{name}`",
        "Ours": _ms(row.seconds),
        **{library: _ms(best_of(library)) for library in LIBRARIES},
        "Speed-up": f"**{row.ratio:.2f}**",
        "TVM's, same budget": _figure(tvm and tvm * row.ratio),
        "Others', recorded": ", ".join(f"{compiler} {ratio}" for compiler, ratio in recorded.items()),
        "Share of limit": f"{share:.0%} of {kind}",
    }


def _tuning(name: str, row: Row) -> dict[str, str]:
    is_default = row.tuning is None and row.ours["default"] == row.ours["final"]
    cells = {"Case": f"`{name}`", "Default's share": "" if is_default else _figure(row.share("default"))}
    cells["Its build, s"] = _figure(row.build_seconds)
    if row.tuning:
        cells[f"Share after {EARLY_SECONDS} s"] = _figure(row.share("early"))
        cells |= {"Tuning, s": f"{row.tuning.seconds:.0f}", "Trials": str(row.tuning.trials)}
        cells["Median trial, s"] = _figure(row.tuning.median_trial_seconds)
    return cells


def _means(rows: Mapping[str, Row], target: str) -> str:
    """A set that is not all there says so."""
    cases = all_cases(target)
    suite = [name for name, case in cases.items() if case.group == "suite" and not name.endswith("_f16")]
    sets: list[tuple[str, Sequence[str], Callable[[Row], float | None]]] = [
        ("Speed-up, the suite in f32 and u8", suite, lambda row: row.ratio),
        ("Speed-up, those with a vendor's kernel", [n for n in suite if n not in _NO_VENDOR_KERNEL], lambda r: r.ratio),
        ("Speed-up, the added operators", [n for n in cases if cases[n].group == "added"], lambda row: row.ratio),
        ("Speed-up, odd sizes", [n for n in cases if cases[n].group == "odd"], lambda row: row.ratio),
        ("Default's share of the tuned speed", list(cases), lambda row: row.tuning and row.share("default")),
        (f"Share of it after {EARLY_SECONDS} s", list(cases), lambda row: row.share("early")),
    ]
    lines = []
    for title, names, figure in sets:
        if values := {name: value for name in names if name in rows and (value := figure(rows[name]))}:
            lowest = min(values, key=values.__getitem__)
            lines.append(
                {
                    "Figure": title,
                    "Cases": str(len(names)) if len(values) == len(names) else f"only {len(values)} of {len(names)}",
                    "Geometric mean": _figure(statistics.geometric_mean(values.values())),
                    "Lowest": f"{values[lowest]:.2f}, `{lowest}`",
                }
            )
    return _table(lines)


def _totals(results: Results) -> Iterable[str]:
    if rows := results.rows.values():
        peak = statistics.median(row.operations_per_second for row in rows) / 1e9
        rates = [row.bytes_per_second / 1e9 for row in rows]
        yield f"- Limits: {peak:.0f} GFLOP/s of multiply-adds, and {min(rates):.0f} to {max(rates):.0f} GB/s."
        yield f"- The longest build of a default schedule takes {max(row.build_seconds for row in rows):.2f} s."
    if results.call_seconds is not None:
        yield f"- A call of a tiny kernel takes {results.call_seconds * 1e6:.1f} µs of the host's time."


def _table(rows: Iterable[Mapping[str, str]]) -> str:
    """Without its empty columns, and padded to be read in a terminal too."""
    body = list(rows)
    if not body:
        return ""
    columns = [column for column in body[0] if any(row[column] for row in body)]
    lines = [columns, *([row[column] for column in columns] for row in body)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{float(f'{seconds * 1e3:.3g}'):g}"


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
