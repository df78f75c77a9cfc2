"""Selects the rows of each test's parameter table that run. JAXGEMM_TESTS names the sample.

exhaustive  every row
full        what CI runs: a pairwise covering array of each table marked `pairwise`, and every row of the others
quick       one row of each test in `full`, on the CPU kernels if it has such a row, and one more on the CUDA kernels
rest        `full` without `quick`

Each parameter of a test is a factor of its table. A parameter that is a dict contributes one factor for each key.
"""

import collections
import itertools
import os

import pytest
from covering_arrays import find_covering_rows

SAMPLE_NAMES = ("exhaustive", "full", "quick", "rest")
# Every collected item, before sampling and before -m and -k.
COLLECTED_ITEMS = pytest.StashKey[list]()
# In order of increasing cost: the reference compiles slowly, and CI runs the CUDA kernels in a simulator.
_BACKENDS = ("cpu", "reference", "cuda")
_BACKEND_FACTORS = ("implementation", "kernels")


def get_sample_name(config):
    """The default is `full` if a path, -k or -m selects tests, and otherwise `quick`."""
    sample_name = os.environ.get("JAXGEMM_TESTS")
    if not sample_name:
        has_selection = config.option.file_or_dir or config.option.keyword or config.option.markexpr
        return "full" if has_selection else "quick"
    if sample_name not in SAMPLE_NAMES:
        raise pytest.UsageError(f"JAXGEMM_TESTS must be one of {', '.join(SAMPLE_NAMES)}, got {sample_name!r}")
    return sample_name


def group_by_test(items):
    """Returns one table, a list of items, for each test function."""
    tables = collections.defaultdict(list)
    for item in items:
        tables[item.path, item.originalname].append(item)
    return list(tables.values())


def get_backend(item):
    if item.get_closest_marker("kernels"):
        return "cuda"
    return "cpu" if item.get_closest_marker("cpu") else "reference"


def get_factor_values(item):
    """Returns the repr of each factor's value, by factor name."""
    values = {}
    for name, value in item.callspec.params.items():
        values |= {f"{name}.{key}": entry for key, entry in value.items()} if type(value) is dict else {name: value}
    return {name: repr(value) for name, value in values.items()}


def _list_interactions(item, per_backend):
    """Returns the pairs of (factor, value) that running `item` counts as covered."""
    backend = get_backend(item)
    pairs = list(itertools.combinations(sorted(get_factor_values(item).items()), 2))
    if per_backend:
        return [(backend, pair) for pair in pairs]
    if backend == "cuda":
        # CUDA rows skip on most machines, so the pairs of the other factors must not depend on them.
        return [pair for pair in pairs if any(name in _BACKEND_FACTORS for name, _ in pair)]
    return pairs


def select_full_rows(table):
    marker = table[0].get_closest_marker("pairwise")
    if marker is None:
        return table
    per_backend = marker.kwargs.get("per_backend", False)
    interactions = [_list_interactions(item, per_backend) for item in table]
    if not all(interactions):
        raise pytest.UsageError(f"{table[0].nodeid} is marked pairwise, which needs at least two factors")
    costs = [_BACKENDS.index(get_backend(item)) for item in table]
    return [table[index] for index in find_covering_rows(interactions, costs)]


def select_quick_rows(full_rows):
    """Tests marked `default_xla_flags` also keep a reference row. Slow tests with one backend keep no row."""
    first_rows = {get_backend(item): item for item in reversed(full_rows)}
    if full_rows[0].get_closest_marker("slow") and len(first_rows) == 1:
        return []
    if "cpu" in first_rows and not full_rows[0].get_closest_marker("default_xla_flags"):
        first_rows.pop("reference", None)
    return list(first_rows.values())


def select_items(sample_name, items):
    """Returns the set of items in the sample."""
    if sample_name == "exhaustive":
        return set(items)
    tables = [select_full_rows(table) for table in group_by_test(items)]
    full_items = {item for table in tables for item in table}
    quick_items = {item for table in tables for item in select_quick_rows(table)}
    return {"full": full_items, "quick": quick_items, "rest": full_items - quick_items}[sample_name]
