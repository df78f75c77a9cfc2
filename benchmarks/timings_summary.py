"""Groups the rows of a timings directory by case, and computes rates and ratios."""

from collections.abc import Iterable
from typing import NamedTuple

from candidates import JAXGEMM
from timings import CASE_COLUMNS, DENSE_BOUND, Row


class CaseTimings(NamedTuple):
    columns: Row  # the columns that identify the case
    rows: dict[str, Row]  # keyed by candidate name; failed candidates are omitted

    def get_speedup(self, candidate: str) -> float:
        """Returns the time of `candidate` divided by jaxgemm's time."""
        return float(self.rows[candidate]["microseconds"]) / float(self.rows[JAXGEMM]["microseconds"])

    def get_tflops(self, candidate: str) -> float:
        return int(self.rows[candidate]["flops"]) / float(self.rows[candidate]["microseconds"]) / 1e6

    def list_peers(self) -> list[str]:
        return [name for name in self.rows if not name.startswith(JAXGEMM) and name != DENSE_BOUND]


def group_by_case(rows: Iterable[Row]) -> dict[tuple[str, ...], CaseTimings]:
    """Groups `rows` by `CASE_COLUMNS` and weight format."""
    cases: dict[tuple[str, ...], CaseTimings] = {}
    for row in rows:
        columns = {name: row[name] for name in (*CASE_COLUMNS, "weights")}
        case = cases.setdefault(tuple(columns.values()), CaseTimings(columns, {}))
        if not row["failure"]:
            case.rows[row["candidate"]] = row
    return cases


def get_token_count(row: Row) -> int:
    return int(row["shape"].partition("x")[0])


def is_plain_layer(row: Row) -> bool:
    """Whether `row` is a bf16 layer without biases. Only these layers enter the geometric mean and the chart."""
    return (row["op"], row["dtype"]) == ("moe_mlp", "bfloat16")


def describe_layer(row: Row) -> str:
    dtype = "" if row["dtype"] == "bfloat16" else f", {row['dtype']}"
    return f"{row['label']}, {get_token_count(row):,} tokens{dtype}"
