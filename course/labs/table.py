"""A lab's result, as a table and as a picture."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Pair(NamedTuple):
    predicted: float
    measured: float


Row = dict[str, str | float | Pair]  # By column. The first column, and any that holds text, name the row.
PAIR_HEADING = "predicted measured"


def text(cell: str | float | Pair) -> str:
    if isinstance(cell, Pair):
        return f"{text(cell.predicted):>9} {text(cell.measured):>8}"
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.1f}" if cell >= 10 else f"{cell:.2f}"
    return str(cell)


def print_rows(rows: Iterable[Row]) -> list[Row]:
    """Each row is printed as soon as it has been measured."""
    printed: list[Row] = []
    for row in rows:
        lines = [[text(cell) for cell in row.values()]]
        if not printed:
            print()
            headings = [PAIR_HEADING if isinstance(cell, Pair) else "" for cell in row.values()]
            lines = [list(row), *([headings] if any(headings) else []), *lines]
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for line in lines:
            print("   ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)).rstrip(), flush=True)
        printed.append(row)
    return printed


def plot(rows: list[Row], file: Path) -> str:
    """Draw a panel for each column that has a prediction, or else for each number. Returns a line for the learner."""
    if not importlib.util.find_spec("matplotlib"):
        return "For a plot of this table: pip install matplotlib"
    from matplotlib.figure import Figure

    first, *others = rows[0]
    names = [first, *(column for column in others if isinstance(rows[0][column], str))]
    columns = [column for column in others if isinstance(rows[0][column], Pair)]
    columns = columns or [column for column in others if column not in names]
    figure = Figure(figsize=(4.5 * len(columns), 3.5), layout="constrained")
    for panel, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        cells = [row[column] for row in rows]
        if pairs := [cell for cell in cells if isinstance(cell, Pair)]:
            places = range(len(rows))
            panel.bar(places, [pair.predicted for pair in pairs], -0.4, align="edge", label="predicted", color="silver")
            panel.bar(places, [pair.measured for pair in pairs], 0.4, align="edge", label="measured")
            panel.legend()
        else:
            panel.bar(range(len(rows)), cells)
        panel.set_xticks(range(len(rows)), ["\n".join(text(row[name]) for name in names) for row in rows])
        panel.set(title=column, xlabel=", ".join(names))
    try:
        figure.savefig(file)
    except OSError as error:
        return f"The plot could not be saved: {error}"
    return f"The plot is in {file}"
