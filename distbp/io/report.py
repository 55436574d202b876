"""A self-contained page about one run."""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

from distbp.io.files import PathLike, writing
from distbp.runtime.report import Report

_STYLE = """body { font: 15px system-ui; max-width: 48em; margin: 2em auto; color: #222 }
td, th { padding: .15em 1em .15em 0; text-align: left } text { font-size: 12px; fill: #555 }"""
Points = list[tuple[float, float]]  # seconds since the start, and log10 of the residual then


def write_report(
    path: PathLike, title: str, summary: dict[str, Any], report: Report, residuals: Points
) -> None:
    """Write the summary, a chart of the residual, the seconds by phase and each shard's work."""
    busy = [sum(u.seconds for u in report.usage if u.worker == w) for w in range(report.workers)]
    wall, work = sum(report.seconds.values()), [usage.seconds for usage in report.usage]
    shown = {name: x for name, x in summary.items() if name != "seconds" and x is not None}
    if sum(work):
        shown["balance of work"] = max(work) * len(work) / sum(work)
    shards = [
        (n, u.worker, u.seconds, max(wall - busy[u.worker], 0), u.sent / 1e6)
        for n, u in enumerate(report.usage)
    ]
    heads = ("shard", "worker", "work (s)", "its worker's waiting (s)", "sent (MB)")
    page = f"""<!doctype html><meta charset="utf-8"><title>distbp run</title><style>{_STYLE}</style>
<h1>{html.escape(title)}</h1>{_table(shown.items())}
<h2>Residual over time</h2>{_chart(residuals)}
<h2>Seconds by phase</h2>{_table(summary["seconds"].items())}
<h2>Shards</h2>{_table([heads, *shards])}
"""
    with writing(path) as file:
        file.write(page.encode(errors="replace"))


def _table(rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        return f"<td>{html.escape(f'{value:.6g}' if isinstance(value, float) else str(value))}</td>"

    return "<table>" + "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows) + "</table>"


def _chart(points: Points) -> str:
    if not points:
        return "<p>This run had no iterations.</p>"
    end, powers = points[-1][0], [power for _, power in points]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def height(power: float) -> float:
        return round(10 + 240 * (high - power) / (high - low), 1)

    shown = [*points[:: 1 + len(points) // 2000], points[-1]]  # three for each pixel of the width
    line = " ".join(f"{50 + 640 * seconds / end:.1f},{height(power)}" for seconds, power in shown)
    grid = "".join(
        f'<path d="M50 {height(p)}h640" stroke="#ddd"/><text y="{height(p) + 4}">1e{p}</text>'
        for p in range(low, high + 1, 1 + (high - low) // 12)
    )
    axis = f'<text x="50" y="270">0</text><text x="640" y="270">{end:.3g} s</text>'
    curve = f'<polyline points="{line}" fill="none" stroke="#1f5fa8" stroke-width="2"/>'
    return f'<svg viewBox="0 0 700 280" role="img" aria-label="residual">{grid}{axis}{curve}</svg>'
