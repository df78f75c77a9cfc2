"""Prints measured values with their upper bounds, and reports each value that exceeds its bound."""

from collections.abc import Iterable

# The name of a measurement, its value and its upper bound.
Metric = tuple[str, float, float]


def check_bounds(metrics: Iterable[Metric]) -> list[str]:
    """Prints `metrics` as a table, and returns an error message for each value that exceeds its bound or is NaN."""
    print("| Metric | Value | Bound |\n|---|---|---|")
    errors = []
    for name, value, bound in metrics:
        print(f"| {name} | {value:.2f} | {bound} |", flush=True)
        if not value <= bound:
            errors.append(f"{name}: {value:.2f} exceeds its bound of {bound}")
    return errors
