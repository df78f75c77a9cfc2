"""Reads one CSV file of a timings directory. It needs neither JAX nor the other modules of the benchmark."""

import csv
from pathlib import Path

_RENAMED_COLUMNS = {"contender": "candidate"}  # maps the column names in older files to the current names


def read_csv(path: Path) -> tuple[list[str], list[dict[str, str]]]:
    """Returns the column names and the rows."""
    reader = csv.DictReader(path.read_text().splitlines())
    columns = [_RENAMED_COLUMNS.get(name, name) for name in reader.fieldnames or ()]
    reader.fieldnames = columns
    return columns, list(reader)
