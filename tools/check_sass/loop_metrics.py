"""Measures the length and instruction order of mainloops and epilogue loops. Each metric has an upper bound."""

import itertools
import re
from collections.abc import Iterator

from bounds import Metric
from control_flow import Span, count_opcodes, find_backward_branches, find_hot_path, find_loops
from disassembly import Instruction, Kernel

# The architectures on which the bounds were calibrated.
MEASURED_ARCHITECTURES = ("80", "90a")
TRAINING_KERNEL = r"sm90_kernel<__nv_bfloat16, Shape<128, (128|256),"
# The 32-row tile is memory-bound, so a delay before its first HMMA costs nothing.
CP_ASYNC_KERNEL = r"sm80_kernel<Mma<.*128>, true>"
UNALIGNED_KERNEL = r"sm80_kernel<Mma<.*false>"
QUANTIZED_KERNEL = r"quantized_kernel<__nv_bfloat16"

GLOBAL_ACCESS = r"(LDG|STG|LDGSTS|ATOMG|REDG?|UTMALDG|UTMASTG|UBLKCP|LD|ST|ATOM)\b"
LOCAL_ACCESS = "LDL|STL"
TENSOR_CORE_MMA = "HMMA|HGMMA"
GRID_DEPENDENCY_WAIT = "ACQBULK"  # griddepcontrol.wait
OPERAND_LOAD = r"\bLDG\..* pending_chunk\.cuh"
# A kernel has one mainloop for each pair of operand layouts, or for each weight layout and scaling method.
MAINLOOP_COUNT = 4
WEIGHTS_PER_ITERATION = 64  # for each thread


def needs_source_lines(architecture: str, name: str) -> bool:
    """Whether the kernel is measured with OPERAND_LOAD, the only pattern that refers to a source file."""
    return architecture in MEASURED_ARCHITECTURES and bool(re.match(UNALIGNED_KERNEL, name))


def find_mainloop_paths(kernel: Kernel, preferred: str) -> list[list[Instruction]]:
    """Returns the hot path of each mainloop. The mainloops are the shortest loops with a barrier and an MMA."""

    def is_mainloop(span: Span) -> bool:
        mnemonics = {opcode.partition(".")[0] for opcode in set(kernel.opcodes[span[0] : span[1] + 1])}
        return "BAR" in mnemonics and bool({"HMMA", "HGMMA"} & mnemonics)

    spans = sorted(filter(is_mainloop, find_loops(kernel.instructions)), key=lambda span: span[1] - span[0])
    paths = [find_hot_path(kernel.instructions, span, preferred) for span in spans[:MAINLOOP_COUNT]]
    if len(paths) < MAINLOOP_COUNT or not all(paths):
        raise LookupError(f"expected {MAINLOOP_COUNT} mainloops in {kernel}, found {sum(map(bool, paths))}")
    return paths


def find_opcode_index(prefix: str, instructions: list[Instruction], start: int = 0) -> int:
    return next(index for index in range(start, len(instructions)) if instructions[index].opcode.startswith(prefix))


def list_registers(instruction: Instruction) -> list[int]:
    return [int(number) for number in re.findall(r"\bR(\d+)", instruction.text)]


def count_load_rounds(path: list[Instruction]) -> int:
    """Counts the serial rounds of operand loads in `path`.

    A round is a set of loads in flight together. It ends at the first use of one of their destination registers.
    """
    round_count = 0
    pending_registers: set[int] = set()
    for instruction in path:
        registers = list_registers(instruction)
        if pending_registers.intersection(registers):
            pending_registers = set()
        if re.search(OPERAND_LOAD, f"{instruction.text} @ {instruction.source}"):
            round_count += not pending_registers
            pending_registers.update(range(registers[0], registers[0] + (4 if ".128" in instruction.opcode else 1)))
    if round_count == 0:
        raise LookupError(f"no instruction of a mainloop matches {OPERAND_LOAD}: build the module with -lineinfo")
    return round_count


def measure_hopper_epilogue(kernel: Kernel) -> Iterator[Metric]:
    spans = find_backward_branches(kernel.instructions)
    loops = sorted((kernel.instructions[first : last + 1] for first, last in spans), key=len)
    # The shortest loops with an exponential are those of plain SwiGLU, which has one exponential per output.
    for direction, has_global_loads, bound in [("forward", False, 120), ("backward", True, 310)]:
        gate_loop = next(
            loop
            for loop in loops
            if count_opcodes(r"MUFU\.EX2", loop) and bool(count_opcodes(r"LDG\.E\.128", loop)) == has_global_loads
        )
        instruction_count = 8 * len(gate_loop) / count_opcodes(r"MUFU\.EX2", gate_loop)
        yield f"{kernel}: instructions for 8 SwiGLU outputs, {direction}", instruction_count, bound

    reduction_loop = next(loop for loop in loops if count_opcodes(r"LDG\.E\.128\.STRONG\.GPU", loop))
    instruction_count = 128 * len(reduction_loop) / count_opcodes("FADD", reduction_loop)
    yield f"{kernel}: instructions to add 128 split-K partial accumulators", instruction_count, 200
    instructions_before_add = itertools.takewhile(lambda instruction: "FADD" not in instruction.opcode, reduction_loop)
    yield (
        f"{kernel}: round trips for 4 loads of a split-K partial",
        4 / count_opcodes("LDG", instructions_before_add),
        1,
    )


def measure_dequantization(kernel: Kernel) -> Iterator[Metric]:
    """Yields the instructions per weight and the spill count of the mainloops of `kernel`.

    The shortest path is that of the cheapest format. The longest path takes the longer side of every branch.
    """
    # The 128-row tile also loads and multiplies more rows for each weight.
    extra_instruction_count = 0 if ", 16, " in kernel.name else 4
    for path_name, preferred, packed_bound, f32_bound in [("shortest", "MMA", 5, 7), ("longest", ".", 9, 15)]:
        paths = find_mainloop_paths(kernel, preferred)
        for method, uses_f32, bound in [("4-bit in packed pairs", False, packed_bound), ("in f32", True, f32_bound)]:
            length = max(len(path) for path in paths if bool(count_opcodes("FMUL", path)) == uses_f32)
            name = f"{kernel}: instructions per weight, {method}, {path_name} path"
            yield name, length / WEIGHTS_PER_ITERATION, bound + extra_instruction_count
    spill_count = sum(count_opcodes(LOCAL_ACCESS, path) for path in find_mainloop_paths(kernel, LOCAL_ACCESS))
    yield f"{kernel}: local loads and stores in its mainloops", spill_count, 0


def measure_barrier_to_mma(kernel: Kernel) -> Iterator[Metric]:
    distances = []
    for path in find_mainloop_paths(kernel, "HMMA|LDGSTS"):
        barrier_index = find_opcode_index("BAR", path)
        distances.append(find_opcode_index("HMMA", path, barrier_index) - barrier_index - 1)
    yield f"{kernel}: instructions between the barrier and the first HMMA", max(distances), 20


def measure_unaligned_loads(kernel: Kernel) -> Iterator[Metric]:
    """Yields the load rounds per K tile on the path with the most loads, which is the path for unaligned rows."""
    paths = find_mainloop_paths(kernel, f"HMMA|{OPERAND_LOAD}")
    yield f"{kernel}: serial rounds of unaligned loads per K tile", max(map(count_load_rounds, paths)), 1


def measure_spills(kernel: Kernel) -> Iterator[Metric]:
    yield f"{kernel}: local loads and stores", sum(bool(re.match(LOCAL_ACCESS, opcode)) for opcode in kernel.opcodes), 0


def measure_dependent_launches(kernels: list[Kernel]) -> Iterator[Metric]:
    prologues = [
        kernel.opcodes[: kernel.opcodes.index(GRID_DEPENDENCY_WAIT)]
        for kernel in kernels
        if GRID_DEPENDENCY_WAIT in kernel.opcodes
    ]
    access_count = sum(bool(re.match(GLOBAL_ACCESS, opcode)) for prologue in prologues for opcode in prologue)
    yield f"{len(prologues)} kernels with griddepcontrol.wait: global accesses before it", access_count, 0


# Each entry is a kernel name pattern, the architectures to measure, and the measurement function.
MEASUREMENTS = [
    (TRAINING_KERNEL, ("90a",), measure_hopper_epilogue),
    (QUANTIZED_KERNEL, MEASURED_ARCHITECTURES, measure_dequantization),
    (CP_ASYNC_KERNEL, MEASURED_ARCHITECTURES, measure_barrier_to_mma),
    (UNALIGNED_KERNEL, MEASURED_ARCHITECTURES, measure_unaligned_loads),
    (r"gemv_kernel", ("90a",), measure_spills),
]


def measure_kernels(kernels: list[Kernel]) -> Iterator[Metric]:
    for pattern, architectures, measure in MEASUREMENTS:
        # A variant that an architecture never launches is compiled to a trap, and has no MMA.
        matching_kernels = [
            kernel
            for kernel in kernels
            if kernel.architecture in architectures
            and re.match(pattern, kernel.name)
            and kernel.has_opcode(TENSOR_CORE_MMA)
        ]
        if not matching_kernels:
            raise LookupError(f"no kernel for the architectures {architectures} matches {pattern}")
        for kernel in matching_kernels:
            yield from measure(kernel)
    yield from measure_dependent_launches(kernels)
