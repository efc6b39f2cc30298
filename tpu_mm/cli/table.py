"""Prints the tables in the commands' reports."""

from collections.abc import Mapping, Sequence


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """The first row's keys are the headings. The first column is aligned left, and the others right."""
    lines = [list(rows[0])]
    for row in rows:
        lines.append([str(cell) for cell in row.values()])
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        cells = [cell.rjust(width) for cell, width in zip(line, widths)]
        cells[0] = line[0].ljust(widths[0])
        print("  ".join(cells))
