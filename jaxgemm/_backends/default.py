"""The default backend: the compiled kernels, except for the dense GEMMs on which XLA is faster."""

from jax import Array, lax

from .._kernel_choice import resolve_config
from .cpu_heuristic import should_use_xla_on_cpu
from .cuda_heuristic import compute_with_xla, should_use_xla_on_gpu
from .ffi import KernelBackend
from .problem import GemmProblem, Operand
from .reference import REFERENCE

KERNELS = "kernels"
XLA = "xla"
# The backends of a dense GEMM, as the tuning file names them.
DENSE_BACKENDS = (KERNELS, XLA)


def _format_operand(operand: Operand) -> str:
    lengths = ",".join(map(str, operand.array.shape))
    return f"{operand.subscripts}={operand.array.dtype}[{lengths}]"


def _make_dense_signature(problem: GemmProblem) -> str:
    """The tuning key for the choice among `DENSE_BACKENDS`. The kernels' custom call has a separate signature."""
    fields = [_format_operand(operand) for operand in (problem.lhs, problem.rhs, problem.bias) if operand is not None]
    if problem.numerics.precision == lax.Precision.HIGHEST:
        fields.append("highest")
    return " ".join(["dense", *fields, "->", f"{problem.out}={problem.dtype}"])


class DefaultBackend(KernelBackend):
    def compute_gemm(self, problem: GemmProblem) -> Array:
        if problem.groups is None and problem.rhs.quantization is None and self._select_dense_backend(problem) == XLA:
            return compute_with_xla(problem) if self.library.name == "cuda" else REFERENCE.compute_gemm(problem)
        return super().compute_gemm(problem)

    def _select_dense_backend(self, problem: GemmProblem) -> str:
        kernel_choice = problem.numerics.kernel_choice
        signature = _make_dense_signature(problem)
        should_use_xla = should_use_xla_on_cpu if self.library.name == "cpu" else should_use_xla_on_gpu
        heuristic_backend = XLA if should_use_xla(problem) else KERNELS
        backend_name = (
            resolve_config(self.library.name, kernel_choice.get_forced_config(signature)) or heuristic_backend
        )
        if backend_name not in DENSE_BACKENDS:
            raise ValueError(
                f"the backend forced for {signature!r} must be one of {DENSE_BACKENDS}, got {backend_name!r}"
            )
        if kernel_choice.on_dense_gemm is not None:
            kernel_choice.on_dense_gemm(signature, backend_name)
        return backend_name
