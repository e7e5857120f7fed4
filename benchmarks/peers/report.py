"""Formats medians and ratios as a table and as a chart."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape
from statistics import median

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.measure import Sample

# By workload, then by contender.
Samples = dict[str, dict[str, list[Sample]]]


@dataclass(frozen=True)
class Metric:
    title: str
    values: dict[str, float]
    ratios: dict[str, float]
    """Speed relative to the fastest peer that ran, so higher is better for durations too."""

    def format_value(self, name: str) -> str:
        if name not in self.values:
            return "failed"
        return f"{self.values[name]:.1f}" + (f" ({self.ratios[name]:.2f}x)" if self.ratios else "")


def compute_metrics(samples: Samples) -> Iterator[Metric]:
    for workload, results in samples.items():
        kind, _, mode = workload.partition("-")
        mode = "streamed" if mode == "streamed" else "not streamed"
        steady = {
            name: median(sample.steady_calls_per_second for sample in runs) for name, runs in results.items() if runs
        }
        overall = {
            name: median(sample.overall_calls_per_second for sample in runs) for name, runs in results.items() if runs
        }
        if kind == "steps":
            yield _build_metric(f"ms per step, {mode}", steady, lambda rate: 1000 / rate)
        else:
            yield _build_metric(f"calls/s, whole process, {mode}", overall, float)
            yield _build_metric(f"calls/s, steady, {mode}", steady, float)


def _build_metric(title: str, rates: dict[str, float], convert_rate: Callable[[float], float]) -> Metric:
    peer_rate = max((rate for name, rate in rates.items() if CONTENDERS[name].is_peer), default=None)
    ratios = {name: rate / peer_rate for name, rate in rates.items()} if peer_rate else {}
    return Metric(title, {name: convert_rate(rate) for name, rate in rates.items()}, ratios)


def format_table(names: list[str], columns: list[Metric]) -> str:
    """Return a Markdown table, padded so that it is readable in a terminal too."""
    rows = [["", *(metric.title for metric in columns)]]
    rows += [[CONTENDERS[name].label, *(metric.format_value(name) for metric in columns)] for name in names]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def _select_color(name: str) -> str:
    if name.startswith("perdure"):
        return "#1f6feb"
    return "#6e7781" if CONTENDERS[name].is_peer else "#c4ccd4"


def render_chart(names: list[str], panels: list[Metric]) -> str:
    """Return an SVG with one bar chart per metric. Streamed workloads are on the left."""
    width = 540
    height = 24 * len(names) + 52
    label_width = 210
    bar_width = 210
    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    parts = []
    for index, metric in enumerate(sorted(panels, key=lambda metric: "not streamed" in metric.title)):
        better = "lower" if metric.title.startswith("ms") else "higher"
        parts.append(f'<g transform="translate({index // rows * width + 12} {index % rows * height + 26})">')
        parts.append(f'<text font-weight="bold">{escape(metric.title)} ({better} is better)</text>')
        for line, name in enumerate(names, 1):
            contender = CONTENDERS[name]
            y = 24 * line
            length = bar_width * metric.values.get(name, 0) / max(metric.values.values(), default=1)
            color = _select_color(name)
            parts.append(
                f'<text x="{label_width - 8}" y="{y}" text-anchor="end">{escape(contender.label)}</text>'
                f'<rect x="{label_width}" y="{y - 13}" width="{length:.1f}" height="17" fill="{color}"/>'
                f'<text x="{label_width + length + 6:.1f}" y="{y}">{metric.format_value(name)}</text>'
            )
        parts.append("</g>")
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{columns * width}" height="{rows * height + 24}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328"><rect width="100%" height="100%" fill="white"/>'
    )
    note = f'<text x="12" y="{rows * height + 12}">In brackets: speed relative to the fastest peer.</text>'
    return "\n".join([head, *parts, note, "</svg>\n"])
