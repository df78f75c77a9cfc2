"""The samples' coverage guarantees, checked on every test that this pytest run collected."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import sampling
from covering_arrays import find_covering_rows


@pytest.fixture(scope="module")
def items(pytestconfig):
    return pytestconfig.stash[sampling.COLLECTED_ITEMS]


@pytest.fixture(scope="module")
def samples(items):
    return {name: sampling.select_items(name, items) for name in sampling.SAMPLE_NAMES}


def collect_combinations(rows, strength):
    """Returns every combination of `strength` factor values that occurs in a row."""
    factor_values = (sorted(sampling.get_factor_values(row).items()) for row in rows)
    return {combination for values in factor_values for combination in itertools.combinations(values, strength)}


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("flags", [{"a": a, "b": b} for a in (False, True) for b in (False, True)], ids=str)
@pytest.mark.pairwise
def test_dict_parameter_is_split_into_factors(request, shape, flags):
    """This test also gives the tests below a pairwise table when only this file is collected."""
    expected = {"shape": repr(shape), "flags.a": repr(flags["a"]), "flags.b": repr(flags["b"])}
    assert sampling.get_factor_values(request.node) == expected


def test_full_sample_covers_every_value_and_every_pair(items, samples):
    tables = [table for table in sampling.group_by_test(items) if not samples["full"].issuperset(table)]
    assert tables
    for table in tables:
        marker = table[0].get_closest_marker("pairwise")
        assert marker is not None, table[0].nodeid
        backend_sets = [{"cpu", "reference", "cuda"}, {"cpu", "reference"}]
        if marker.kwargs.get("per_backend"):
            backend_sets += [{"cpu"}, {"reference"}, {"cuda"}]
        for backends, strength in itertools.product(backend_sets, (1, 2)):
            rows = [row for row in table if sampling.get_backend(row) in backends]
            selected_rows = [row for row in rows if row in samples["full"]]
            missing_combinations = collect_combinations(rows, strength) - collect_combinations(selected_rows, strength)
            assert not missing_combinations, table[0].nodeid


def test_quick_and_rest_partition_the_full_sample(items, samples):
    assert samples["quick"] | samples["rest"] == samples["full"]
    assert not samples["quick"] & samples["rest"]
    assert samples["full"] < samples["exhaustive"] == set(items)


def test_quick_sample_runs_every_test_on_the_cpu_kernels(items, samples):
    """The exception is a slow test with a single backend, such as a notebook."""
    for table in sampling.group_by_test(items):
        backends = set(map(sampling.get_backend, table))
        if not table[0].get_closest_marker("slow") or len(backends) > 1:
            quick_backends = {sampling.get_backend(row) for row in table if row in samples["quick"]}
            assert quick_backends, table[0].nodeid
            assert quick_backends >= backends - {"reference"}, table[0].nodeid


def test_covering_array_of_two_large_factors_has_minimum_size():
    rows = list(itertools.product(range(7), range(6), range(2)))
    interactions = [list(itertools.combinations(enumerate(row), 2)) for row in rows]
    assert len(find_covering_rows(interactions, [0] * len(rows))) == 7 * 6


COVER_PROGRAM = """
import itertools, covering_arrays
rows = [row for row in itertools.product("abc", repeat=4) if row[:2] != ("a", "b")]
interactions = [list(itertools.combinations(enumerate(row), 2)) for row in rows]
print(covering_arrays.find_covering_rows(interactions, [0] * len(rows)))
"""


def test_covering_array_is_independent_of_the_hash_seed():
    """xdist requires every worker to collect the same rows."""
    command, directory = [sys.executable, "-c", COVER_PROGRAM], Path(__file__).parent
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in ("1", "2")]
    first_output, second_output = (
        subprocess.check_output(command, cwd=directory, env=env, timeout=60) for env in environments
    )
    assert first_output == second_output
