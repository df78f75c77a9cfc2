"""The Markdown tables that every benchmark prints."""

from collections.abc import Iterable, Sequence
from typing import Any


def format_table(header: Sequence[str], body: Iterable[Sequence[Any]]) -> str:
    lines = [header, *([str(cell).replace("|", "/") for cell in line] for line in body)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
