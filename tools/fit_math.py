"""Fits the polynomials of the compiler's math functions and rewrites `codegen/math/coefficients.py`.

Run it as `python tools/fit_math.py`. It needs mpmath.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import mpmath as mp

mp.mp.prec = 320

OUTPUT = Path(__file__).parents[1] / "compiler/loopwright_compiler/codegen/math/coefficients.py"
PRECISIONS = {"F32": 24, "F64": 53}
GRID_POINTS = 400
MOST_EXCHANGES = 30  # The exchange can cycle once the coefficients that are already rounded set the error.
HEADER = '''"""Minimax polynomials, lowest power first. Written by `tools/fit_math.py`; do not edit."""

from typing import Final

from loopwright_runtime.dtypes import F32, F64
'''


@dataclass(frozen=True)
class Fit:
    """The polynomial P that minimizes the largest `weight(v) * |P(v) - target(v)|` on an interval.

    The weight turns an error in P into the relative error of the function that is built on it.
    """

    name: str
    meaning: str
    target: Callable[[mp.mpf], mp.mpf]
    weight: Callable[[mp.mpf], mp.mpf]
    shapes: dict[str, tuple[int, float, float]]  # For each type: the number of terms, and the interval.


def of_root(function: Callable[[mp.mpf], mp.mpf]) -> Callable[[mp.mpf], mp.mpf]:
    return lambda square: function(mp.sqrt(square))


FITS = (
    Fit(
        "EXP",
        "exp(r) = 1 + r P(r), for |r| <= log(2) / 2",
        lambda r: mp.expm1(r) / r,
        lambda r: abs(r) / mp.exp(r),
        {"F32": (5, -0.3466, 0.3466), "F64": (11, -0.3466, 0.3466)},
    ),
    Fit(
        "TANH",
        "tanh(r) = r + r^3 P(r^2), for |r| <= log(2) / 4",
        of_root(lambda r: (mp.tanh(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.tanh(r)),
        {"F32": (2, 0, 0.1733**2), "F64": (6, 0, 0.1733**2)},
    ),
    Fit(
        "ERF",
        "erf(x) = u / sqrt(1 + u^2), where u = x + x P(x^2), until erf(x) rounds to 1",
        of_root(lambda x: mp.erf(x) / mp.sqrt(1 - mp.erf(x) ** 2) / x - 1),
        of_root(lambda x: x * (1 - mp.erf(x) ** 2) ** 1.5 / mp.erf(x)),
        {"F32": (9, 0, 4**2), "F64": (28, 0, 6**2)},
    ),
    Fit(
        "LOG",
        "log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2), for |s| <= 3 - sqrt(8)",
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        of_root(lambda s: s**3 / (2 * mp.atanh(s))),
        {"F32": (3, 0, 0.1716**2), "F64": (7, 0, 0.1716**2)},
    ),
    Fit(
        "PRECISE_LOG",
        "log((1 + s) / (1 - s)) = 2 s + 2 s^3 / 3 + s^5 P(s^2), for |s| <= 3 - sqrt(8)",
        of_root(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        of_root(lambda s: s**5 / (2 * mp.atanh(s))),
        {"F64": (7, 0, 0.1716**2)},
    ),
    Fit(
        "ROUGH_EXP2",
        "2^r = 1 + r P(r), for |r| <= 1 / 2",
        lambda r: (2**r - 1) / r,
        lambda r: abs(r) / 2**r,
        {"F64": (7, -0.5, 0.5)},
    ),
    Fit(
        "ROUGH_LOG2",
        "log2((1 + s) / (1 - s)) = s P(s^2), for |s| <= 3 - sqrt(8)",
        of_root(lambda s: 2 * mp.atanh(s) / (s * mp.ln2)),
        of_root(lambda s: s * mp.ln2 / (2 * mp.atanh(s))),
        {"F64": (5, 0, 0.1716**2)},
    ),
    # In f64 the nearest quarter turn of a large angle is missed by a little, so the interval is wider.
    Fit(
        "SIN",
        "sin(r) = r + r^3 P(r^2), for |r| up to a little over pi / 4",
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
        {"F32": (3, 0, 0.786**2), "F64": (6, 0, 0.86**2)},
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r^2 P(r^2), for |r| up to a little over pi / 4",
        of_root(lambda r: (mp.cos(r) - 1) / r**2),
        of_root(lambda r: r**2 / mp.cos(r)),
        {"F32": (3, 0, 0.786**2), "F64": (7, 0, 0.86**2)},
    ),
)


def remez(rows: list[list[mp.mpf]], targets: list[mp.mpf]) -> list[mp.mpf]:
    """The c that minimizes the largest |row . c - target|, by exchanging points of alternating error."""
    count = len(rows[0])
    points = [(2 * i + 1) * len(rows) // (2 * count + 2) for i in range(count + 1)]
    tried = []
    for _ in range(MOST_EXCHANGES):
        system = mp.matrix([[*rows[point], (-1) ** i] for i, point in enumerate(points)])
        *solution, level = mp.lu_solve(system, [targets[point] for point in points])
        errors = [mp.fdot(row, solution) - target for row, target in zip(rows, targets, strict=True)]
        sizes = [abs(error) for error in errors]
        tried.append((max(sizes), solution))
        if max(sizes) <= abs(level) * 1.001:
            break
        candidates = [point for point, size in enumerate(sizes) if size >= abs(level) * 0.999]
        signs = [mp.sign(error) for error in errors]
        points = [max(run, key=sizes.__getitem__) for _, run in groupby(candidates, signs.__getitem__)]
        while len(points) > count + 1:
            points.pop(0 if sizes[points[0]] < sizes[points[-1]] else -1)
    return min(tried)[1]


def rounded(value: mp.mpf, precision: int) -> float:
    with mp.workprec(precision):
        return float(+value)


def solve(fit: Fit, dtype: str) -> tuple[list[float], float]:
    """The coefficients and their error. Each is rounded in turn, and the later ones make up for that."""
    terms, low, high = fit.shapes[dtype]
    grid = [low + (high - low) * mp.sinpi((i + 0.5) / (2 * GRID_POINTS)) ** 2 for i in range(GRID_POINTS)]
    weights = [fit.weight(v) for v in grid]
    rows = [[weight * v**power for power in range(terms)] for v, weight in zip(grid, weights, strict=True)]
    residuals = [weight * fit.target(v) for v, weight in zip(grid, weights, strict=True)]
    coefficients = []
    for power in range(terms):
        # Dividing out the sign of v^power keeps the errors of the best fit alternating.
        signs = [mp.sign(row[power]) for row in rows]
        remaining = [[sign * entry for entry in row[power:]] for sign, row in zip(signs, rows, strict=True)]
        best = remez(remaining, [sign * residual for sign, residual in zip(signs, residuals, strict=True)])
        coefficients.append(rounded(best[0], PRECISIONS[dtype]))
        residuals = [residual - coefficients[-1] * row[power] for residual, row in zip(residuals, rows, strict=True)]
    return coefficients, float(max(map(abs, residuals)))


def main() -> None:
    lines = [HEADER]
    for fit in FITS:
        lines += [f"# {fit.meaning}", f"{fit.name}: Final = {{"]
        for dtype in fit.shapes:
            coefficients, error = solve(fit, dtype)
            lines += [
                f"    {dtype}: (  # Relative error {error:.1e}",
                *[f"        {c!r}," for c in coefficients],
                "    ),",
            ]
        lines += ["}", ""]
    OUTPUT.write_text("\n".join(lines))


if __name__ == "__main__":
    main()
