"""Tunes the GEMMs of a trial one at a time, and prints the results."""

import shutil
import sys
from collections.abc import Callable, Mapping, Sequence

import jax

from .._backends.default import DENSE_BACKENDS, KERNELS
from .device import is_out_of_memory
from .selection import Selection, select_fastest
from .timing import Sampler
from .trial import Trial
from .tuning_file import TunedConfig


def _show_progress(text: str) -> None:
    """Overwrites the current line of a terminal with `text`. It prints nothing if stderr is redirected."""
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r\x1b[K{text[:width]}", end="", file=sys.stderr, flush=True)


def _print_line(line: str) -> None:
    _show_progress("")
    print(line, flush=True)


def _print_selection(selection: Selection, default_name: str) -> None:
    for name, seconds in sorted(selection.median_seconds.items(), key=lambda item: item[1]):
        _print_line(f"    {1e3 * seconds:10.4f} ms  {name}{' (default)' if name == default_name else ''}")
    if selection.tuned_config is None:
        _print_line("    nothing is measurably faster than the default")
    else:
        _print_line(f"    selected {selection.tuned_config.kernel}: {selection.tuned_config.speedup:.2f}x")


class Tuner:
    def __init__(self, on_result: Callable[[Mapping[str, TunedConfig | None]], None]) -> None:
        """`on_result` is called with each new entry of `results`."""
        self._on_result = on_result
        self.results: dict[str, TunedConfig | None] = {}  # keyed by signature; None keeps the default config
        self.failure_count = 0

    def tune_trial(self, trial: Trial) -> None:
        """Tunes the kernel configs first, so that XLA is then compared with the fastest config of each dense GEMM."""
        dense_backends = trial.get_dense_backends()
        kernel_backends = dict.fromkeys(dense_backends, KERNELS)
        for launch in trial.list_launches(kernel_backends):
            self._tune_gemm(trial, launch.signature, launch.config, launch.candidates, kernel_backends)
        for signature, backend in dense_backends.items():
            self._tune_gemm(trial, signature, backend, DENSE_BACKENDS, {})

    def _tune_gemm(
        self,
        trial: Trial,
        signature: str,
        default_name: str,
        candidates: Sequence[str],
        forced_configs: Mapping[str, str],
    ) -> None:
        """Selects among `candidates` for `signature`. While timing, `forced_configs` overrides `self.results`."""
        if signature in self.results:
            return
        _print_line(f"  {trial.title}: {signature}")
        tuned_configs = {
            tuned_signature: tuned_config.kernel
            for tuned_signature, tuned_config in self.results.items()
            if tuned_config is not None
        }
        candidate_names = list(dict.fromkeys([default_name, *candidates]))
        samplers: dict[str, Sampler] = {}
        for index, name in enumerate(candidate_names, 1):
            _show_progress(f"    checking {index} of {len(candidate_names)}: {name}")
            try:
                samplers[name] = trial.make_checked_sampler({**tuned_configs, **forced_configs, signature: name})
            except (ArithmeticError, jax.errors.JaxRuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                self.failure_count += 1
                _print_line(f"    FAILED  {name}: {error}")
                if name == default_name:
                    # The bug may be in any GEMM of the pass, and the other candidates have no baseline.
                    return

        if len(samplers) == 1:
            _print_line(f"    {default_name} is the only candidate")
            self._record_result(signature, None)
            return
        _show_progress(f"    timing {len(samplers)} candidates")
        selection = select_fastest(samplers, default_name)
        _print_selection(selection, default_name)
        self._record_result(signature, selection.tuned_config)

    def _record_result(self, signature: str, tuned_config: TunedConfig | None) -> None:
        self.results[signature] = tuned_config
        self._on_result({signature: tuned_config})
