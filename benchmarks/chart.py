"""The speed-ups as an SVG. It has no background, and its colours are mid-tones that read on white and on black."""

import itertools
import math
from collections.abc import Iterator
from html import escape
from typing import Final

from benchmarks.report import describe, in_order
from benchmarks.results import Results

_GREY, _FASTER, _SLOWER = "#768390", "#2f81f7", "#d9730d"
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 820, 190, 620, 76, 22
_GROUPS: Final = {"suite": "The suite", "added": "Added operators", "odd": "Odd sizes", "other": "Other sizes"}


def svg(results: Results) -> str:
    rows = in_order(results)
    ratios = [ratio for row in rows.values() for ratio in (row.ratio, row.ratio * (row.share("default") or 1))]
    lowest, highest = math.floor(math.log2(min([*ratios, 0.5]))), math.ceil(math.log2(max([*ratios, 2])))

    def place(ratio: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    shapes, y = [], _TOP
    for group, members in itertools.groupby(rows.items(), lambda item: item[1].group):
        y += _ROW
        shapes.append(_text(12, y, _GROUPS[group], 'font-weight="600"'))
        for name, row in members:
            y += _ROW
            start, end = sorted((place(1), place(row.ratio)))
            colour = _FASTER if row.ratio >= 1 else _SLOWER
            shapes += [
                _text(
                    24,
                    y,
                    name if len(name) < 24 else name[:22] + "…",
                    'font-family="ui-monospace, monospace" font-size="12"',
                ),
                f'<rect x="{start:.1f}" y="{y - 11}" width="{max(end - start, 1):.1f}" height="14" fill="{colour}"/>',
                _text(_RIGHT + 62, y, f"{row.ratio:.2f}x", f'text-anchor="end" font-weight="600" fill="{colour}"'),
                _text(_RIGHT + 72, y, row.best_peer.partition(" (")[0]),
            ]
            if row.tuning:
                shapes.append(_mark(place(row.ratio * (row.share("default") or 1)), y))
        y += 6

    def axis() -> Iterator[str]:
        for power in range(lowest, highest + 1):
            x, opacity = place(2.0**power), 0.25 if power else 1
            yield f'<path d="M{x:.1f} {_TOP + 6}V{y + 4}" stroke="{_GREY}" stroke-opacity="{opacity}"/>'
            yield _text(x, _TOP, str(2**power) if power >= 0 else f"1/{2**-power}", 'text-anchor="middle"')

    title = "Speed-up over the fastest library"
    head = [_text(12, 24, title, 'font-size="16" font-weight="600"'), _text(12, 44, describe(results.setting))]
    head.append(_text(_RIGHT + 72, _TOP, "Fastest library", 'font-weight="600"'))
    if results.setting.budget is not None:
        head += [_mark(_RIGHT + 22, 24), _text(_RIGHT + 34, 24, "With no tuning")]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 12}" width="{_WIDTH}" role="img"'
            f' font-family="system-ui, sans-serif" font-size="13" fill="{_GREY}">',
            f"<title>{title}</title>",
            *head,
            *axis(),
            *shapes,
            "</svg>\n",
        ]
    )


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(words)}</text>'


def _mark(x: float, y: float) -> str:
    return f'<circle cx="{x:.1f}" cy="{y - 4}" r="3.5" fill="white" stroke="#444c56" stroke-width="1.5"/>'
