"""The process that uses the device. It is replaced when a call hangs, crashes or corrupts the CUDA context."""

import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax.numpy as jnp

Result = dict[str, Any]


def make_error_result(error: Exception) -> Result:
    """Converts `error` to a result that is returned instead of raised, since a peer's exception may not pickle."""
    return {"error": f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:200]}


def probe_device() -> None:
    """Raises if a faulty kernel has corrupted the CUDA context."""
    (jnp.zeros(1) + 1).item()


def _call_with_timeout(timeout: int, function: Callable[..., Any], *arguments: Any) -> Any:
    signal.alarm(timeout)  # SIGALRM is unhandled, so it terminates the process even inside a compiler or a kernel
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


class Worker:
    def __init__(self) -> None:
        self._start_process()

    def _start_process(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def close(self) -> None:
        self._pool.shutdown()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(function, *arguments).result()

    def call_isolated(self, timeout: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Runs `function` with a timeout in seconds. It restarts the process afterwards if the device is unusable."""
        try:
            result = self.call(_call_with_timeout, timeout, function, *arguments)
        except BrokenProcessPool:
            result = {"error": f"it crashed, or exceeded timeout={timeout} s"}
        try:
            # A failed call may have left a kernel running that never terminates.
            self.call(_call_with_timeout, timeout, probe_device)
        except Exception:
            self.close()
            self._start_process()
        return result
