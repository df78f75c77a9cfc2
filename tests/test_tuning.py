"""`python -m jaxgemm tune` and `use_tuning`. Tests that depend on the selected config use fake timings."""

import importlib.metadata
import itertools
import json
import re
import stat
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgemm
from jaxgemm.__main__ import main
from jaxgemm._backends.ffi import library
from jaxgemm._backends.ffi.launches import record_launches
from jaxgemm._tuning import command, context, device, selection, trial, tuner, tuning_file

GROUPED_ARGUMENTS = ["--grouped-matmul", "24", "32", "16", "3"]
RELEASED_FILE = Path(__file__).parent / "data/tuning-74ebbf9.json"  # written by `tune` at that commit
VERSION = importlib.metadata.version("jaxgemm")


def run_tune(path, *arguments):
    return main(["tune", str(path), *arguments])


def get_default_device_kind():
    return device.get_device_kind(device.get_default_device())


def read_tuned_kernels(path):
    return {
        signature: tuned_config.kernel
        for signature, tuned_config in tuning_file.read_tuning(path)[get_default_device_kind()].configs.items()
    }


def write_tuned_kernels(path, implementation, configs, kind=None, version=VERSION):
    configs_by_signature = {signature: tuning_file.TunedConfig(config, 1.5) for signature, config in configs.items()}
    tuning_file.update_tuning(path, kind or get_default_device_kind(), implementation, version, configs_by_signature)


def run_grouped_matmul(**options):
    lhs = jnp.asarray(np.arange(24 * 32).reshape(24, 32) % 5, jnp.bfloat16)
    return jaxgemm.grouped_matmul(lhs, jnp.ones((3, 32, 16), jnp.bfloat16), [4, 0, 20], **options)


def get_alternative_config(launch):
    return next(config for config in launch.candidates if config != launch.config)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


@pytest.fixture
def faster_alternative(monkeypatch):
    """Each GEMM has one candidate besides the default, with a fake timing that is twice as fast."""
    tune_gemm = tuner.Tuner._tune_gemm

    def tune_with_one_alternative(self, trial, signature, default_config, candidates, forced_configs):
        alternatives = [name for name in candidates if name != default_config]
        tune_gemm(self, trial, signature, default_config, alternatives[:1], forced_configs)

    def select_with_fake_timings(samplers, default_config):
        return selection.select_fastest(
            {name: (lambda: 2.0) if name == default_config else (lambda: 1.0) for name in samplers}, default_config
        )

    monkeypatch.setattr(tuner.Tuner, "_tune_gemm", tune_with_one_alternative)
    monkeypatch.setattr(tuner, "select_fastest", select_with_fake_timings)


def test_every_candidate_is_checked_and_timed(kernels, path, capsys):
    _, (launch,) = record_launches(run_grouped_matmul)
    assert run_tune(path, *GROUPED_ARGUMENTS) == 0
    timed_configs = re.findall(r"^ +[\d.]+ ms  (\S+)", capsys.readouterr().out, re.MULTILINE)
    assert sorted(timed_configs) == sorted(launch.candidates)
    assert tuning_file.read_tuning(path)[get_default_device_kind()].implementation == kernels


def test_a_tuned_config_applies_only_inside_use_tuning(kernels, path, faster_alternative):
    run_gemm = jax.jit(run_grouped_matmul)
    expected, (default_launch,) = record_launches(run_gemm)
    assert run_tune(path, *GROUPED_ARGUMENTS) == 0
    assert read_tuned_kernels(path) == {default_launch.signature: get_alternative_config(default_launch)}
    with jaxgemm.use_tuning(path):
        result, (tuned_launch,) = record_launches(run_gemm)
    assert tuned_launch.config == get_alternative_config(default_launch)
    np.testing.assert_array_equal(result, expected)
    assert record_launches(run_gemm)[1] == [default_launch]


def test_a_tuned_layer_covers_a_training_step(kernels, path, faster_alternative):
    assert run_tune(path, "--moe-mlp", "8", "4", "2", "32", "16", "--gradients") == 0
    ids = np.arange(16).reshape(8, 2) % 4

    def compute_loss(x, w_gate_up, w_down, weights):
        return jaxgemm.moe_mlp(x, w_gate_up, w_down, ids, weights).sum()

    operands = [jnp.ones(shape, jnp.bfloat16) for shape in [(8, 32), (4, 32, 32), (4, 16, 32)]]
    run_step = jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2, 3)))
    with jaxgemm.use_tuning(path):
        _, launches = record_launches(lambda: run_step(*operands, jnp.ones((8, 2))))
    assert len(launches) == 6
    assert read_tuned_kernels(path) == {
        launch.signature: launch.config for launch in launches if len(launch.candidates) > 1
    }


def get_lowered_implementation(function):
    return library.find_implementation(jax.jit(function).lower().as_text())


def test_tuning_switches_the_backend_of_a_dense_gemm_unless_it_is_forced(kernels, path, faster_alternative):
    assert run_tune(path, "--bmm", "2", "8", "16", "24", "--dtype", "float32") == 0
    x, y = jnp.ones((2, 8, 16)), jnp.ones((2, 16, 24))

    def get_bmm_implementation(**options):
        return get_lowered_implementation(lambda: jaxgemm.bmm(x, y, **options))

    default_implementation = get_bmm_implementation()
    with jaxgemm.use_tuning(path):
        assert {default_implementation, get_bmm_implementation()} == {kernels, "reference"}
        assert get_bmm_implementation(implementation=kernels) == kernels
        np.testing.assert_array_equal(jaxgemm.bmm(x, y), np.full((2, 8, 24), 16))


def test_a_released_file_takes_effect(kernels, monkeypatch):
    ((device_kind, device_tuning),) = [
        item for item in tuning_file.read_tuning(RELEASED_FILE).items() if item[1].implementation == kernels
    ]
    monkeypatch.setattr(context, "get_device_kind", lambda device: device_kind)
    x, y = jnp.ones((2, 8, 16), jnp.bfloat16), jnp.ones((2, 16, 24), jnp.bfloat16)
    expected = run_grouped_matmul()
    with jaxgemm.use_tuning(RELEASED_FILE):
        result, (launch,) = record_launches(run_grouped_matmul)
        _, (dense_launch,) = record_launches(lambda: jaxgemm.bmm(x, y, implementation=kernels))
        assert get_lowered_implementation(lambda: jaxgemm.bmm(x, y)) == "reference"
    for tuned_launch in (launch, dense_launch):
        assert tuned_launch.config == device_tuning.configs[tuned_launch.signature].kernel
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    ("options", "make_weights"),
    [
        ("int8 --block all 1", lambda w: jaxgemm.quantize(w, jnp.int8, (128, 1))),
        ("int4 --block 32 1 --transpose-weights", lambda w: jaxgemm.quantize(w.mT, jnp.int4, (1, 32))),
        ("float8_e4m3fn --block 128 128", lambda w: jaxgemm.quantize(w, jnp.float8_e4m3fn, (128, 128))),
        ("float4_e2m1fn --block 32 1", lambda w: jaxgemm.quantize(w, jnp.float4_e2m1fn, (32, 1))),
        (
            "uint4 --block 64 1 --scales-dtype float16 --zero-points-dtype uint8",
            lambda w: jaxgemm.Quantized(
                w.astype(jnp.uint4), jnp.ones((3, 2, 32), jnp.float16), jnp.ones((3, 2, 32), jnp.uint8), (64, 1)
            ),
        ),
        (
            "int8 --block 64 1 --scales-dtype float8_e4m3fn",  # `quantize`'s scales underflow in this dtype
            lambda w: jaxgemm.Quantized(w.astype(jnp.int8), jnp.ones((3, 2, 32), jnp.float8_e4m3fn), None, (64, 1)),
        ),
    ],
    ids=["int8", "int4", "fp8", "mxfp4", "zero_points", "narrow_scales"],
)
def test_a_tuned_config_applies_to_matching_quantized_weights(options, make_weights, kernels, path, faster_alternative):
    weights = make_weights(jnp.ones((3, 128, 32)))

    def run_gemm():
        lhs = jnp.ones((8, 128), jnp.bfloat16)
        return jaxgemm.grouped_matmul(lhs, weights, [3, 0, 5], transpose_rhs="transpose" in options)

    expected, (default_launch,) = record_launches(run_gemm)
    assert run_tune(path, "--grouped-matmul", "8", "128", "32", "3", "--weights-dtype", *options.split()) == 0
    with jaxgemm.use_tuning(path):
        result, (tuned_launch,) = record_launches(run_gemm)
    assert tuned_launch.config == get_alternative_config(default_launch)
    np.testing.assert_array_equal(result, expected)


def test_a_tuned_quantized_layer_covers_its_gradient_in_x(kernels, path, faster_alternative):
    options = "--moe-mlp 8 4 2 64 32 --gradients --weights-dtype int4 --block 32 1"
    assert run_tune(path, *options.split()) == 0
    weights = [jaxgemm.quantize(jnp.ones(shape), jnp.int4, (32, 1)) for shape in [(4, 64, 64), (4, 32, 64)]]

    def compute_loss(x):
        return jaxgemm.moe_mlp(x, *weights, np.arange(16).reshape(8, 2) % 4, jnp.ones((8, 2))).sum()

    with jaxgemm.use_tuning(path):
        _, launches = record_launches(
            lambda: jax.jit(jax.value_and_grad(compute_loss))(jnp.ones((8, 64), jnp.bfloat16))
        )
    tuned_configs = {launch.signature: launch.config for launch in launches if len(launch.candidates) > 1}
    assert tuned_configs
    assert tuned_configs.items() <= read_tuned_kernels(path).items()


def test_batch_invariant_ignores_a_tuned_config(kernels, path):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    _, (invariant_launch,) = record_launches(lambda: run_grouped_matmul(batch_invariant=True))
    other_config = next(config for config in default_launch.candidates if config != invariant_launch.config)
    write_tuned_kernels(path, kernels, {invariant_launch.signature: other_config})
    with jaxgemm.use_tuning(path):
        assert record_launches(run_grouped_matmul)[1][0].config == other_config
        assert record_launches(lambda: run_grouped_matmul(batch_invariant=True))[1] == [invariant_launch]


def test_configs_of_another_implementation_are_ignored(kernels, path):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    write_tuned_kernels(path, "cuda" if kernels == "cpu" else "cpu", {default_launch.signature: "other config"})
    with jaxgemm.use_tuning(path):
        assert record_launches(run_grouped_matmul)[1] == [default_launch]


def test_an_incorrect_candidate_is_never_selected(kernels, path, faster_alternative, monkeypatch, capsys):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    compile_batch = trial.Trial._compile_batch

    def compile_with_a_fault(self, forced_configs, call_count):
        run_batch = compile_batch(self, forced_configs, call_count)
        return (
            (lambda: run_batch().at[5, 5].add(1))
            if get_alternative_config(default_launch) in forced_configs.values()
            else run_batch
        )

    monkeypatch.setattr(trial.Trial, "_compile_batch", compile_with_a_fault)
    assert run_tune(path, *GROUPED_ARGUMENTS) == 1
    assert f"FAILED  {get_alternative_config(default_launch)}: its result is wrong" in capsys.readouterr().out
    assert read_tuned_kernels(path) == {}


@pytest.mark.cpu
def test_a_second_run_replaces_only_what_it_measured(path, monkeypatch):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    write_tuned_kernels(
        path, "cpu", {default_launch.signature: get_alternative_config(default_launch), "another shape": "panels"}
    )
    other_device_tuning = tuning_file.DeviceTuning(
        "cuda", VERSION, {default_launch.signature: tuning_file.TunedConfig("other config", 1.2)}
    )
    tuning_file.update_tuning(path, "another device", "cuda", VERSION, other_device_tuning.configs)
    monkeypatch.setattr(
        tuner,
        "select_fastest",
        lambda samplers, default: selection.select_fastest(dict.fromkeys(samplers, lambda: 1.0), default),
    )
    assert run_tune(path, *GROUPED_ARGUMENTS) == 0
    assert read_tuned_kernels(path) == {"another shape": "panels"}
    assert tuning_file.read_tuning(path)["another device"] == other_device_tuning


def raise_in_selection(monkeypatch, error, completed_selection_count=0):
    select_fastest, selection_indices = tuner.select_fastest, itertools.count()

    def select_or_raise(samplers, default):
        if next(selection_indices) == completed_selection_count:
            raise error
        return select_fastest(samplers, default)

    monkeypatch.setattr(tuner, "select_fastest", select_or_raise)


@pytest.mark.cpu
@pytest.mark.parametrize("version", [VERSION, "0.0.1"])
def test_an_interrupt_before_any_result_leaves_the_file_unchanged(version, path, monkeypatch, capsys):
    write_tuned_kernels(path, "cpu", {"another shape": "panels"}, version=version)
    content = path.read_bytes()
    raise_in_selection(monkeypatch, KeyboardInterrupt())
    assert run_tune(path, *GROUPED_ARGUMENTS) == 130
    assert "Interrupted" in capsys.readouterr().err
    assert {entry: entry.read_bytes() for entry in path.parent.iterdir()} == {path: content}


@pytest.mark.cpu
def test_an_interrupt_within_a_pass_keeps_its_earlier_results(path, faster_alternative, monkeypatch):
    raise_in_selection(monkeypatch, KeyboardInterrupt(), completed_selection_count=1)
    assert run_tune(path, "--moe-mlp", "8", "4", "2", "32", "16") == 130
    assert len(read_tuned_kernels(path)) == 1


@pytest.mark.cpu
def test_the_first_result_replaces_the_configs_of_another_version(path, faster_alternative, capsys):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    write_tuned_kernels(path, "cpu", {"another shape": "panels"}, version="0.0.1")
    assert run_tune(path, *GROUPED_ARGUMENTS) == 0
    assert re.search("will replace this device's 1 tuned configs .* jaxgemm 0.0.1", capsys.readouterr().out)
    assert read_tuned_kernels(path) == {default_launch.signature: get_alternative_config(default_launch)}


@pytest.mark.cpu
def test_a_run_preserves_unknown_keys_the_mode_and_a_symlink(path, faster_alternative):
    _, (default_launch,) = record_launches(run_grouped_matmul)
    write_tuned_kernels(path, "cpu", {default_launch.signature: "outdated", "another shape": "panels"})
    write_tuned_kernels(path, "cuda", {"a shape": "other config"}, kind="another device")
    document = json.loads(path.read_text()) | {"owner": "me"}
    for device_record in document["devices"].values():
        device_record["host"] = "mine"
        for tuned_config in device_record["winners"].values():
            tuned_config["note"] = "checked"
    path.write_text(json.dumps(document))
    path.chmod(0o600)
    link = path.with_name("link.json")
    link.symlink_to(path.name)

    assert run_tune(link, *GROUPED_ARGUMENTS) == 0
    document["devices"][get_default_device_kind()]["winners"][default_launch.signature] |= {
        "kernel": get_alternative_config(default_launch),
        "speedup": 2.0,
    }
    assert json.loads(path.read_text()) == document
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert link.is_symlink()
    assert set(path.parent.iterdir()) == {path, link}


@pytest.mark.cpu
def test_running_out_of_memory_is_reported_and_fails_no_candidate(path, monkeypatch, capsys):
    monkeypatch.setattr(trial.Trial, "make_checked_sampler", lambda *_: jnp.zeros((2**20, 2**28)).block_until_ready())
    assert run_tune(path, *GROUPED_ARGUMENTS) == 1
    output = capsys.readouterr()
    assert "Out of memory: " in output.err
    assert "FAILED" not in output.out
    assert not path.exists()


@pytest.mark.parametrize(
    ("candidate_seconds", "is_selected"),
    [
        ([0.9], True),
        ([0.9] * 9 + [5.0], True),  # despite an outlier
        ([0.98], False),  # below the minimum speedup
        ([0.5, 0.5, 1.1], False),  # fails the sign test
        ([0.5] * 5 + [1.0] * 15, False),  # faster only in the screening rounds
        ([1.1], False),
    ],
)
def test_only_a_significant_speedup_is_selected(candidate_seconds, is_selected):
    result = selection.select_fastest(
        {"default": lambda: 1.0, "other": itertools.cycle(candidate_seconds).__next__}, "default"
    )
    assert result.tuned_config == (tuning_file.TunedConfig("other", 1.11) if is_selected else None)


def make_file_content(version=1, implementation="cpu", kernel="panels"):
    configs_by_signature = {"a signature": {"kernel": kernel, "speedup": 1.1}}
    device_tuning = {"implementation": implementation, "jaxgemm_version": VERSION, "winners": configs_by_signature}
    return json.dumps({"format": "jaxgemm tuning", "version": version, "devices": {"a device": device_tuning}}).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is corrupt"),
        (b"\xff\xfe\x00", "is corrupt"),
        (b"[]", "is corrupt.*'format'"),
        (make_file_content()[:-9], "is corrupt"),
        (make_file_content(version="1"), "is corrupt.*'version'"),
        (make_file_content(implementation="tpu"), "is corrupt.*'tpu'"),
        (make_file_content(kernel=3), "is corrupt.*'kernel'"),
        (make_file_content(version=2, kernel=3), "is a tuning file of version 2.*Upgrade"),
    ],
    ids=range(8),
)
def test_a_corrupt_or_newer_file_raises_with_its_name(content, cause, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))} {cause}"):
        jaxgemm.use_tuning(path)


@pytest.mark.parametrize("difference", [{"kind": "another device"}, {"version": "0.0.1"}], ids=str)
def test_a_file_for_another_device_or_version_warns_and_changes_nothing(difference, path):
    expected, launches = record_launches(run_grouped_matmul)
    configs = {launch.signature: "no such kernel" for launch in launches}
    write_tuned_kernels(path, "cpu", configs, **difference)
    with pytest.warns(UserWarning, match=f"{re.escape(str(path))} was not tuned for"), jaxgemm.use_tuning(path):
        np.testing.assert_array_equal(run_grouped_matmul(), expected)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("new.json", "nothing to tune"),
        ("new.json --model mixtral-8x7b", "--model and --tokens"),
        ("new.json --bmm 1 0 1 1", "positive integer, got '0'"),
        ("new.json --moe-mlp 8 2 3 16 16", "at most the 2 EXPERTS, got 3"),
        ("new.json --grouped-matmul 2147483648 1 1 1", "at most 2147483647, got 2147483648"),
        ("new.json --bmm 100000 100000 100000 1", "100000 x 1 needs at least 1,862,719.7 GiB of memory"),
        ("new.json --gemm 10000000 1 10000000", "needs at least"),  # the result exceeds memory
        ("new.json --moe-mlp 10000000 2 2 1 10000000", "needs at least"),  # the intermediates exceed memory
        ("new.json --moe-mlp 10000000 10000000 1 1 1", "needs at least"),  # the routing exceeds memory
        ("new.json --gemm 1 1 1 --weights-dtype int4", "int4 needs --block K N"),
        ("new.json --gemm 1 1 1 --block 32 1", "need a --weights-dtype among int8, "),
        ("absent/new.json --bmm 1 1 1 1", "cannot write absent/new.json"),
        ("notes.txt --bmm 1 1 1 1", "notes.txt is corrupt, or is not a tuning file"),
    ],
)
def test_an_invalid_command_is_rejected_and_writes_nothing(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "make_trials", lambda *_: pytest.fail("it allocated the operands"))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments.split()])
    assert cause in capsys.readouterr().err
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {"notes.txt": "mine"}
