"""Line charts as inline SVG."""

from collections.abc import Mapping, Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _TOP, _RIGHT, _BOTTOM = 460, 260, 62, 30, 16, 40
_COLOURS = ("#2563eb", "#d97706")

Points = Sequence[tuple[int, float]]


def line_chart(title: str, lines: Mapping[str, Points], number_format: str) -> str:
    """Each line is a list of (epoch, value). Lines without points are left out, and so is a chart without lines."""
    lines = {name: points for name, points in lines.items() if points}
    if not lines:
        return ""
    epochs, values = zip(*(point for points in lines.values() for point in points), strict=True)
    first, last, low, high = min(epochs), max(epochs), min(values), max(values)
    margin = (high - low) * 0.05 or 0.01
    low, high = max(low - margin, min(low, 0)), high + margin

    def x(epoch: int) -> float:
        return _LEFT + ((epoch - first) / (last - first) if last > first else 0.5) * (_WIDTH - _LEFT - _RIGHT)

    def y(value: float) -> float:
        return _TOP + (high - value) / (high - low) * (_HEIGHT - _TOP - _BOTTOM)

    parts = [f'<text x="{(_WIDTH + _LEFT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">epoch</text>']
    for tick in (low + (high - low) * i / 4 for i in range(5)):
        parts.append(f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:{number_format}}</text>')
    for epoch in range(first, last + 1, (last - first) // 10 + 1):
        parts.append(f'<text x="{x(epoch):.1f}" y="{_HEIGHT - _BOTTOM + 18}" text-anchor="middle">{epoch}</text>')
    for i, (name, points) in enumerate(lines.items()):
        path = " ".join(f"{x(epoch):.1f},{y(value):.1f}" for epoch, value in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{_COLOURS[i]}" stroke-width="2"/>')
        parts += [f'<circle cx="{x(e):.1f}" cy="{y(v):.1f}" r="3" fill="{_COLOURS[i]}"/>' for e, v in points]
        parts.append(f'<text x="{_LEFT + 170 * i}" y="14" style="fill:{_COLOURS[i]}">{escape(name)}</text>')
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
