"""Step time and memory as an SVG bar chart."""

from collections.abc import Callable, Iterator
from typing import Any
from xml.sax.saxutils import escape

_COLOURS = {"stock": "#9aa3ad", "patched": "#0b6fc2"}
_BAR, _PANEL, _ROW, _TOP = 220, 380, 40, 76  # pixels
_PANELS: dict[str, tuple[str, Callable[[float], str], tuple[str, str]]] = {
    "step_seconds": ("Step time", lambda seconds: f"{seconds:.2f} s", ("faster", "slower")),
    "added_bytes": ("Memory beyond the weights", lambda size: f"{size / 2**20:,.0f} MiB", ("less", "more")),
}


def svg(document: dict[str, Any]) -> str:
    """Each pair of bars has its own scale, because workloads differ a hundredfold."""
    results, machine = document["workloads"], document["machine"]
    left = 28 + 8 * max((len(result["name"]) for result in results), default=0)
    width, height = left + len(_PANELS) * _PANEL, _TOP + _ROW * len(results) + 6
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>']
    parts.append(
        _text(12, 24, f"TRL {machine['versions']['trl']} on {machine['device']} ({machine['kind']})")
    )
    for place, (side, colour) in enumerate(_COLOURS.items()):
        x = width - 170 + 70 * place
        parts += [_bar(x, 13, 13, colour), _text(x + 18, 24, side)]
    for column, (figure, (title, _, _)) in enumerate(_PANELS.items()):
        parts.append(_text(left + column * _PANEL, _TOP - 14, title, ' font-weight="bold"'))
        for row, result in enumerate(results):
            parts += _pair(result, figure, left + column * _PANEL, _TOP + row * _ROW)
    parts += [_text(12, _TOP + row * _ROW + 19, result["name"]) for row, result in enumerate(results)]
    frame = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    frame += ' font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _pair(result: dict[str, Any], figure: str, x: int, y: int) -> Iterator[str]:
    _, label_of, (better, worse) = _PANELS[figure]
    values = {side: result[side].get(figure) for side in _COLOURS}
    largest = max(value or 1e-9 for value in values.values())
    for place, (side, value) in enumerate(values.items()):
        length = 0 if value is None else max(1, round(_BAR * value / largest))
        label = "not measured" if value is None else label_of(value)
        if side == "patched" and all(values.values()):
            ratio = result["speedup"] if figure == "step_seconds" else values["stock"] / value
            label += f", {ratio:.1f}x {better}" if ratio >= 1 else f", {1 / ratio:.1f}x {worse}"
        yield _bar(x, y + 15 * place, length, _COLOURS[side])
        yield _text(x + length + 5, y + 15 * place + 11, label)


def _bar(x: int, y: int, length: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{length}" height="13" fill="{colour}"/>'


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}"{style}>{escape("".join(filter(str.isprintable, words)))}</text>'
