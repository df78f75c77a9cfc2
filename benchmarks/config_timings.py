"""Reads the timings of the Hopper configs on grouped GEMMs, for the cost model's fit and its replay test."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from timings_csv import read_csv

TIMINGS_DIRECTORY = Path(__file__).parent / "timings"
_CONFIG_PREFIX = "sm90-wgmma-tma-"
# Differences below this ratio are within the noise of a power-limited GPU.
SIGNIFICANT_RATIO = 1.05
_HELD_OUT_PERIOD = 5


class TimedGemm(NamedTuple):
    name: str
    form: str  # forward, dx or dw
    shape: tuple[int, int, int, int]  # m, k, n and the group count of the forward GEMM
    microseconds: dict[str, float]  # keyed by config name
    is_held_out: bool = False  # its shape is excluded from the cost model's fit

    @property
    def fastest_config(self) -> str:
        return min(self.microseconds, key=self.microseconds.__getitem__)

    @property
    def slower_configs(self) -> list[str]:
        """The configs that are slower than the fastest by more than `SIGNIFICANT_RATIO`."""
        max_microseconds = SIGNIFICANT_RATIO * self.microseconds[self.fastest_config]
        return [config for config, time in self.microseconds.items() if time > max_microseconds]


def _read_rows(path: Path) -> Iterator[tuple[dict[str, str], TimedGemm]]:
    _, rows = read_csv(path)
    for row in rows:
        m, k, n, group_count = (int(row[column]) for column in ("m", "k", "n", "groups"))
        name = f"{path.parent.name}/{row['label']}/{m}x{k}x{n}x{group_count}/{row['routing']}/{row['form']}"
        yield row, TimedGemm(name, row["form"], (m, k, n, group_count), {})


def _read_config_pairs(path: Path) -> Iterator[TimedGemm]:
    """Reads a grouped.csv, whose rows have the TFLOP/s of two configs."""
    for row, gemm in _read_rows(path):
        m, k, n, _ = gemm.shape
        for config, tflops in [("default_config", "jaxgemm_tflops"), ("best_other_config", "best_other_tflops")]:
            gemm.microseconds[_CONFIG_PREFIX + row[config]] = 2 * m * k * n / float(row[tflops]) / 1e6
        yield gemm


def _read_config_sweep(path: Path) -> Iterator[TimedGemm]:
    """Reads a configs.csv, which has a row for each config."""
    gemms: dict[str, TimedGemm] = {}
    for row, gemm in _read_rows(path):
        if row["dtype"] == "bfloat16" and row["candidate"].startswith(_CONFIG_PREFIX):
            gemms.setdefault(gemm.name, gemm).microseconds[row["candidate"]] = float(row["microseconds"])
    yield from gemms.values()


def read_timed_gemms(directory: Path = TIMINGS_DIRECTORY) -> list[TimedGemm]:
    """Reads every H100 run under `directory`. Every fifth shape, in sorted order, is held out."""
    gemms = [gemm for path in sorted(directory.glob("h100-*/grouped.csv")) for gemm in _read_config_pairs(path)]
    gemms += [gemm for path in sorted(directory.glob("h100-*/configs.csv")) for gemm in _read_config_sweep(path)]
    held_out_shapes = sorted({gemm.shape for gemm in gemms})[_HELD_OUT_PERIOD // 2 :: _HELD_OUT_PERIOD]
    return [gemm._replace(is_held_out=gemm.shape in held_out_shapes) for gemm in gemms]
