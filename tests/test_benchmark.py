"""The benchmark runs, reports, and recovers from its peers' faults. No test depends on a timing."""

import csv
import dataclasses
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxgemm._tuning.timing import measure_medians

pytest.importorskip("tqdm")
pytestmark = pytest.mark.skipif("PTXSIM" in os.environ, reason="too much arithmetic for the simulator")

BENCHMARKS_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
TORCH_STUB = """
import os, numpy
int32 = numpy.int32
class Tensor(numpy.ndarray):
    detach = contiguous = lambda self: self
from_dlpack = lambda x: numpy.asarray(x).view(Tensor)
def _grouped_mm(x, w, offs):
    if w.ndim == 2:
        os._exit(1)
    return x @ w[0]
"""


def test_a_wrong_or_crashing_peer_is_a_row_of_the_report(import_module, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(TORCH_STUB)
    monkeypatch.syspath_prepend(tmp_path)  # for the worker process, which inherits sys.path
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_module = import_module("run")
    original_call = run_module.Worker.call

    def call_with_tiny_peak_rates(self, function, *arguments):
        return original_call(self, function, *((0, True) if function is run_module.measure_machine else arguments))

    monkeypatch.setattr(run_module.Worker, "call", call_with_tiny_peak_rates)
    filters = ["^grouped(_transpose_lhs)?/short/.*/forward/", "float32", "--peers", "torch|numpy"]
    assert run_module.main([*filters, "--duration=0", f"--output={tmp_path}"]) == 0
    cases = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert {case["op"] for case in cases} == {"grouped", "grouped_transpose_lhs"}
    for case in cases:
        assert ("is wrong" if case["op"] == "grouped" else "crashed") in case["results"]["torch._grouped_mm"]["error"]
        assert case["vs_best"] == case["results"]["numpy"]["seconds"] / case["results"]["jaxgemm"]["seconds"]
        assert case["name"] in (tmp_path / "table.md").read_text()


@pytest.fixture
def import_module(monkeypatch):
    """Imports a module of benchmarks/ by name, for one test only, since tests/ may use the same module name."""
    module_names = [path.stem for path in BENCHMARKS_DIRECTORY.glob("*.py")]
    for name in module_names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(BENCHMARKS_DIRECTORY)
    yield importlib.import_module
    for name in module_names:
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def expected_results_cache():
    return {}


@pytest.mark.parametrize("mode", ["jit", "vmap", "shard_map"])
@pytest.mark.parametrize(
    ("op", "dims", "transpose_weights", "peers"),
    [
        ("grouped", (20, 7, 9, 30), False, ["torch.mm", "numpy"]),
        ("grouped", (20, 8, 12, 30), False, ["torch._grouped_mm", "numpy"]),
        ("moe_mlp", (5, 4, 2, 16, 24), False, ["transformers-eager", "transformers-grouped_mm"]),
        ("moe_mlp", (5, 4, 2, 16, 24), True, ["transformers-eager", "transformers-grouped_mm"]),
    ],
)
def test_the_cpu_peers_give_the_expected_results(
    op, dims, transpose_weights, peers, mode, import_module, monkeypatch, expected_results_cache
):
    pytest.importorskip("torch")
    pytest.importorskip("transformers", minversion="5")
    if import_module("problem").is_gpu_backend():
        pytest.skip("these peers run on a CPU")
    monkeypatch.setattr(import_module("problem"), "get_rotation_bytes", lambda: 1)
    case = import_module("cases").Case(op, "tiny", dims, "dirichlet", True, mode, "float32", transpose_weights)
    compute_expected = import_module("problem").Problem._compute_expected

    def get_expected(self, inputs):
        """The expected results do not depend on `mode`, so the reference is compiled once for all modes."""
        key = op, dims, transpose_weights
        if key not in expected_results_cache:
            expected_results_cache[key] = compute_expected(self, inputs)
        return expected_results_cache[key]

    monkeypatch.setattr(import_module("problem").Problem, "_compute_expected", get_expected)
    results = {peer: import_module("measure").measure_candidate(case, peer, seed=0, duration=0) for peer in peers}
    assert {peer: result.get("error") for peer, result in results.items()} == dict.fromkeys(peers)


def test_inputs_rotate_through_distinct_memory(import_module):
    case = import_module("cases").Case("grouped", "few-rows", (4, 512, 512, 8), "balanced", dtype="float32")
    problem = import_module("problem").Problem(case, seed=0)
    weight_pointers = {inputs[1].unsafe_buffer_pointer() for inputs in problem.inputs}
    assert len(weight_pointers) * problem.read_bytes >= import_module("problem").get_rotation_bytes() >= 128 << 20


def test_fresh_shapes_follow_the_seed_and_keep_their_ranges(import_module):
    seed_0_shapes, seed_1_shapes = (
        {case.dims for case in import_module("cases").list_all_cases(False, seed) if case.label == "fresh"}
        for seed in (0, 1)
    )
    assert len(seed_0_shapes) == 12
    assert not seed_0_shapes & seed_1_shapes
    for m, k, n, group_count in seed_0_shapes | seed_1_shapes:
        assert 32 <= m <= 10_000 and 16 <= k <= 1500 and 16 <= n <= 1500 and 8 <= group_count <= 300


def test_the_summary_compares_with_numpy_and_torch_and_never_counts_the_reference_as_a_peer(import_module):
    def make_case(label, **seconds_by_candidate):
        cost_fields = {"flops": 1, "bytes": 1, "read_bytes": 1, "peak_bytes": None, "compile_seconds": 0}
        results = {
            name: cost_fields | {"seconds": elapsed_seconds} for name, elapsed_seconds in seconds_by_candidate.items()
        }
        settings = {"op": "grouped", "backward": False, "mode": "jit", "dtype": "float32", "weights_dtype": ""}
        return settings | {"name": label, "label": label, "results": results}

    peak_rates = {"flops_per_second": {"float32": 1}, "bytes_per_second": 1, "read_bytes_per_second": 1}
    machine = peak_rates | {"gpu": False, "hardware": "a CPU", "implementation": "reference", "versions": {}}
    cases = [
        make_case("long", jaxgemm=1, numpy=2, reference=0.5, **{"torch.mm": 3}),
        make_case("fresh", jaxgemm=1, numpy=9, ragged_dot=4, **{"torch.mm": 8}),
    ]
    run_record = {"command": "", "machine": machine, "planned": 2, "cases": cases}
    assert {row.name: row.fastest_peer for row in import_module("report").list_case_results(run_record)} == {
        "long": "numpy",
        "fresh": "ragged_dot",
    }
    cells = [cell.strip() for cell in import_module("report").format_report(run_record).splitlines()[-1].split("|")]
    assert cells[1:7] == ["grouped_matmul", "float32", "2", "4.00x (2.00)", "2.00x (2.00)", "8.00x (8.00)"]


def test_the_worker_restarts_after_a_timeout(import_module):
    worker = import_module("worker").Worker()
    first_pid = worker.call(os.getpid)
    assert "exceeded timeout=1 s" in worker.call_isolated(1, time.sleep, 600)["error"]
    assert worker.call_isolated(60, os.getpid) != first_pid
    worker.close()


def test_a_peer_that_does_not_fit_is_not_run(import_module, monkeypatch):
    monkeypatch.setattr(import_module("candidates"), "get_free_bytes", lambda: 1000)
    case = import_module("cases").Case("grouped", "tiny", (20, 16, 16, 3), "balanced", dtype="float32", tiny=True)
    assert list(import_module("measure").measure_candidate(case, "ragged_dot", seed=0, duration=0)) == ["does_not_fit"]


@pytest.mark.cpu
@pytest.mark.parametrize(("op", "dims"), [("grouped", (20, 16, 24, 3)), ("moe_mlp", (5, 4, 2, 16, 24))])
def test_the_variants_give_the_expected_results_with_mixed_dtypes(op, dims, import_module):
    case = import_module("cases").Case(
        op, "tiny", dims, "balanced", dtype="float32", weights_dtype="bfloat16", tiny=True
    )
    assert import_module("problem").Problem(case, seed=0).inputs[0][1].dtype == "bfloat16"
    candidate_names = ["jaxgemm", "batch_invariant", "widened_first", "ragged_dot"]
    results = {
        name: import_module("measure").measure_candidate(case, name, seed=0, duration=0) for name in candidate_names
    }
    assert {name: result.get("error") for name, result in results.items()} == dict.fromkeys(candidate_names)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_layer_benchmark_checks_and_reports_each_variant(import_module, capsys):
    jax.config.update("jax_disable_most_optimizations", True)  # it compiles over 50 tiny programs
    import_module("layer").main(["--tiny", "--duration=0", "--rounds=1"])
    lines = [line for line in capsys.readouterr().out.splitlines() if re.search(r"^\|.*\dx ", line)]
    layout_count, format_count, scan_count = 7, 6, 4
    assert len(lines) == layout_count + 2 * format_count + scan_count


def test_the_layer_benchmark_rejects_a_wrong_result(import_module):
    layer_module = import_module("layer")
    rng = np.random.default_rng(0)
    variant = import_module("layer_variants").make_variant(
        import_module("layer_variants").LayerWeights.draw_random(layer_module.TINY_SHAPES.model, rng)
    )
    up, down = variant.weights
    with pytest.raises(ArithmeticError, match="the decode result of negated is wrong"):
        layer_module._compare_variants(
            layer_module.BenchmarkRun(layer_module.TINY_SHAPES, {"gpu": True, "bytes_per_second": 1}, rng, 0, 1),
            {"negated": variant._replace(weights=(up, -down))},
            ["decode"],
        )


@pytest.fixture
def tables(import_module, monkeypatch):
    """benchmarks/tables.py, with its worker in this process, so that a test can patch what the worker runs."""
    pytest.importorskip("torch")
    monkeypatch.setattr(import_module("worker").Worker, "call", lambda self, function, *arguments: function(*arguments))
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr("gc.freeze", lambda: None)
    return import_module("tables")


def run_tables(tables, directory, *arguments):
    return tables.main([str(directory), *arguments, "--tiny", "--sample-seconds=0", "--rounds=1", "--timeout=0"])


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("table", "pattern", "expected"),
    [
        ("layer", "/float16/training", {"jaxgemm", "jaxgemm_unfused", "torch._grouped_mm"}),
        ("layer", "biases.*training", {"jaxgemm", "jaxgemm_unfused", "torch._grouped_mm"}),
        ("decode", "qwen3-30b/8x", {"bf16", "int8", "fp8", "int4", "mxfp4"}),
        ("dense", "many-slots.*training", {"jaxgemm", "jaxgemm_kernels", "xla"}),
        ("peers", "gpt-oss-up.*/dx", {"jaxgemm", "torch._grouped_mm", "ragged_dot"}),
    ],
)
def test_a_table_has_a_checked_row_for_each_candidate(table, pattern, expected, tables, import_module, tmp_path):
    assert run_tables(tables, tmp_path, table, "--cases", pattern, "--candidates", "jaxgemm|torch|xla|ragged") == 0
    rows = import_module("timings").read_rows(tmp_path, table)
    assert sorted(row["weights"] or row["candidate"] for row in rows) == sorted(expected)
    for row in rows:
        assert row["failure"] == ""
        assert float(row["error"]) < 0.03 < float(row["microseconds"])
    assert rows[0]["shape" if table in ("dense", "peers") else "label"] in import_module(
        "timings_report"
    ).format_report(tmp_path)


@pytest.mark.cpu
def test_the_sweep_has_a_row_for_each_config_and_a_second_run_repeats_no_case(tables, import_module, tmp_path):
    assert run_tables(tables, tmp_path, "configs", "--cases", "/f32/.*forward", "--commit", "abc") == 0
    assert run_tables(tables, tmp_path, "configs", "--cases", "/f32/.*(forward|dw)", "--commit", "abc") == 0
    header, *lines = (tmp_path / "configs.csv").read_text().splitlines()
    assert header == "label,m,k,n,groups,routing,dtype,form,candidate,is_default,microseconds"
    assert sorted(line.removeprefix("f32,128,64,64,4,zipf,float32,").rpartition(",")[0] for line in lines) == [
        "dw,by_shape,1",
        "dw,torch._grouped_mm,0",
        "forward,by_shape,1",
        "forward,gemv_kn,0",
        "forward,in_place,0",
        "forward,packed_gemm,0",
        "forward,panels,0",
        "forward,torch._grouped_mm,0",
    ]
    assert {"commit": "abc", "jax": jax.__version__}.items() <= import_module("timings").read_environment(
        tmp_path
    ).items()
    with pytest.raises(SystemExit, match="commit='abc', but this run has 'def'"):
        run_tables(tables, tmp_path, "configs", "--commit", "def")


@pytest.mark.cpu
@pytest.mark.parametrize("wrong_value", [0, np.nan])
def test_a_config_with_one_wrong_row_fails_the_sweep(wrong_value, tables, import_module, tmp_path, monkeypatch, capsys):
    candidate_type = import_module("candidates").JaxCandidate
    prepare_calls = candidate_type.prepare_calls

    def prepare_with_a_fault(self, problem):
        if self.name == "panels":
            self = dataclasses.replace(
                self, make_function=lambda _: lambda *x: problem.workload.jaxgemm_function(*x).at[5].set(wrong_value)
            )
        return prepare_calls(self, problem)

    monkeypatch.setattr(candidate_type, "prepare_calls", prepare_with_a_fault)
    assert run_tables(tables, tmp_path, "configs", "--cases", "/f32/.*forward") == 1
    assert "FAILED panels: ArithmeticError: the result is wrong: error=" in capsys.readouterr().out
    candidates = {row["candidate"] for row in import_module("timings").read_rows(tmp_path, "configs")}
    assert candidates == {"by_shape", "in_place", "gemv_kn", "packed_gemm", "torch._grouped_mm"}


@pytest.mark.cpu
def test_each_candidate_of_the_sweep_is_compiled_with_the_config_that_names_it(tables, import_module):
    case = import_module("cases").make_tiny_case(import_module("table_cases").CONFIG_CASES[0])
    _, *forced_entries, _ = import_module("table_entries").list_config_entries(case, seed=0)
    assert forced_entries
    for entry in forced_entries:
        (call,), _ = entry.candidate.prepare_calls(entry.problem)
        assert f'config = "{entry.candidate.name}"' in call.func.as_text()


@pytest.mark.cpu
def test_a_chain_reports_the_kernels_of_its_last_layer(tables, import_module, tmp_path, monkeypatch):
    measure_module = import_module("table_measure")
    kernels = [measure_module.Kernel(f"kernel {index}", 100 + 10 * index, index) for index in range(6)]  # 2 per layer
    monkeypatch.setattr(measure_module, "_profile_kernels", lambda call: kernels)
    assert run_tables(tables, tmp_path, "decode", "--cases", "gpt-oss/1x") == 0
    assert [row["device_microseconds"] for row in import_module("timings").read_rows(tmp_path, "decode")] == ["9", "9"]
    columns = ("weights", "index", "kernel", "start_microseconds", "microseconds")
    rows = [",".join(map(row.get, columns)) for row in import_module("timings").read_rows(tmp_path, "layer_kernels")]
    assert rows == [f"{name},{row}" for name in ("bf16", "mxfp4") for row in ("0,kernel 4,0,4", "1,kernel 5,10,5")]


def test_each_round_samples_every_candidate_in_a_new_order():
    call_order = []

    def make_sampler(index):
        samples = iter([index, 100 * index, -1])
        return lambda: call_order.append(index) or next(samples)

    medians = measure_medians({index: make_sampler(index) for index in range(8)}, 3, np.random.default_rng(0))
    assert medians == {index: index for index in range(8)}
    assert len({tuple(call_order[start : start + 8]) for start in (0, 8, 16)}) == 3


def test_the_sweep_covers_the_grouped_gemms_of_the_first_timings(import_module):
    columns = ("label", "m", "k", "n", "groups", "routing", "form")
    swept_cases = {
        tuple(map(import_module("timings").get_case_columns(case).get, columns))
        for case in import_module("table_cases").CONFIG_CASES
    }
    with (BENCHMARKS_DIRECTORY / "timings/h100-74ebbf9/grouped.csv").open() as file:
        timed_cases = {tuple(map(row.get, columns)) for row in csv.DictReader(file)}
    assert len(timed_cases) == 54
    assert timed_cases <= swept_cases


def test_a_table_with_the_older_column_name_is_read(import_module, tmp_path):
    header = "label,m,k,n,groups,routing,dtype,form,contender,is_default,microseconds"
    (tmp_path / "configs.csv").write_text(f"{header}\nsweep,8,8,8,2,zipf,bfloat16,dw,a config,1,5\n")
    assert [row["candidate"] for row in import_module("timings").read_rows(tmp_path, "configs")] == ["a config"]


def test_the_report_and_the_chart_compare_times_from_one_table(import_module, tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    timings = import_module("timings")
    timings.record_environment(tmp_path, {"device": "a GPU", "commit": "abc", "jax": "1", "torch": "2"})

    def append_case(table, case, microseconds, **columns):
        columns = timings.get_case_columns(case) | {"flops": 10**9} | columns
        rows = [
            {"candidate": name, "microseconds": time, "is_default": int(name == "a")}
            for name, time in microseconds.items()
        ]
        timings.append_rows(tmp_path, table, [columns | row for row in rows])

    forward, training = import_module("table_cases").LAYER_CASES[:2]
    append_case("layer", forward, {"jaxgemm": 2, "jaxgemm_unfused": 1, "torch._grouped_mm": 8})
    append_case("layer", training, {"jaxgemm": 4, "torch._grouped_mm": 6})
    append_case("layer", training, {"jaxgemm_unfused": 1}, failure="it is wrong")
    append_case("peers", forward, {"jaxgemm": 4, "torch._grouped_mm": 5, "liger": 12})
    append_case("configs", import_module("table_cases").CONFIG_CASES[0], {"a": 10, "b": 8, "torch._grouped_mm": 5})
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda self, path, dpi: figures.append(self))
    import_module("timings_report").main([str(tmp_path), "--chart", "chart.png"])

    report = re.sub(" +", " ", capsys.readouterr().out)
    assert "| qwen3-30b, 16,384 tokens | 2 | 500 | 1,000 | 125 | 0.50x | 4.00x |" in report
    assert "| qwen3-30b, 16,384 tokens | 4 | 250 | - | 167 | - | 1.50x |" in report
    assert "| bfloat16 | forward | 1 | 0.50x (0.50 to 0.50) | 0.80x (0.80 to 0.80) |" in report
    assert "| jaxgemm_unfused | it is wrong |" in report
    assert [[text.get_text() for text in axes.texts] for axes in figures[0].axes] == [["3.00x", "liger"], ["1.50x", ""]]
