"""A pytest plugin that confines a hang or a trap to one test. It needs xdist, which restarts a crashed worker."""

import faulthandler
import os
from collections.abc import Generator

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--test-timeout", type=float, default=60, help="seconds after which a test's worker is killed")
    parser.addoption("--max-tests", type=int, help="run only this many of the tests, evenly spaced")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    max_count = config.getoption("--max-tests")
    if max_count is not None and max_count < len(items):
        items[:] = [items[index * len(items) // max_count] for index in range(max_count)]


def _is_context_corrupted() -> bool:
    """After a trap or an illegal access, every later CUDA call of the process fails."""
    import jax.numpy as jnp

    try:
        (jnp.zeros(1) + 1).item()
    except Exception:
        return True
    return False


class _WorkerPlugin:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._stderr_descriptor = os.dup(2)  # pytest captures the descriptor itself while a test runs
        self._test_failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._test_failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        self._test_failed = False
        # The watchdog thread does not need the GIL, so it terminates the process even inside a compiler or a kernel.
        faulthandler.dump_traceback_later(self._timeout, exit=True, file=self._stderr_descriptor)
        result = yield
        if self._test_failed and _is_context_corrupted():
            os._exit(1)  # xdist reports the crash for the current test, and runs the rest in a new worker
        faulthandler.cancel_dump_traceback_later()
        return result


class _ControllerPlugin:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Prints each failure immediately, since a run that times out never reaches pytest's summary."""
        if report.failed:
            print(f"\n---- {report.nodeid}\n{report.longreprtext}\n", flush=True)


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_WorkerPlugin(config.getoption("--test-timeout")))
    else:
        config.pluginmanager.register(_ControllerPlugin())
