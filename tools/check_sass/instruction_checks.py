"""Checks which instructions each kernel has, and that its wgmmas are asynchronous."""

import re
from collections.abc import Iterator

from disassembly import Kernel

QUANTIZED_WGMMA_KERNEL = r"quantized_kernel<.*\(Arithmetic\)2"
SHARED_WEIGHT_KERNEL = r"sm90_kernel<\w+, (Shape<|TmaGateBackward)"
REGISTER_WEIGHT_KERNEL = r"sm90_kernel<.*RegisterWeightShape"
# Each entry is a kernel name pattern, a minimum compute capability, and the opcodes required at or above it.
REQUIRED_OPCODES = [
    (r"sm90_kernel", 90, ["HGMMA", "UTMALDG", "USETMAXREG", "ACQBULK", "PREEXIT"]),
    (SHARED_WEIGHT_KERNEL, 90, ["UTMASTG", "STSM"]),
    (r"sm90_kernel<.*TmaGateBackward", 90, ["LDGSTS", "LDSM"]),
    (r"sm90_kernel<(__half|__nv_bfloat16), RegisterWeightShape", 90, ["UTMASTG", "LDSM"]),
    (r"sm90_kernel<float", 90, [r"HGMMA\.64x256x8\.F32\.TF32"]),
    (r"sm80_kernel<Mma<.*true>", 80, ["HMMA", "LDSM", "LDGSTS"]),
    (r"sm80_kernel<Mma<__half.*false>", 75, ["HMMA", "LDSM"]),
    (r"sm80_kernel<Fma<float.*false>", 75, ["FFMA"]),
    (r"sm80_kernel<Fma<double.*false>", 75, ["DFMA"]),
    (r"quantized_kernel<.*, 16, \(Arithmetic\)1, \(\w+\)1", 80, ["HMMA", "LDSM", "LDGSTS"]),
    (QUANTIZED_WGMMA_KERNEL, 90, ["HGMMA", "LDGSTS", r"FENCE\.VIEW\.ASYNC"]),
    (r"small_kernel<\w+, Mma", 80, ["HMMA", "LDGSTS"]),
    (r"swiglu_(backward_)?kernel", 75, [r"LDG\.E\.128", r"STG\.E\.128"]),
]
FLOAT_ATOMIC = r"(RED|ATOM)\w*\.\S*(F16|F32|F64)"
# Matches ptxas's warnings about spills, an ignored setmaxnreg and serialized wgmmas.
PTXAS_WARNING = r"spilled to local memory|C7508|C751[0-9]"
WGMMAS_PER_K_TILE = 4
QUANTIZED_WGMMAS_PER_K_TILE = 8


def check_required_opcodes(kernels: list[Kernel]) -> Iterator[str]:
    for pattern, min_capability, opcodes in REQUIRED_OPCODES:
        matching_kernels = [
            kernel
            for kernel in kernels
            if kernel.compute_capability >= min_capability and re.match(pattern, kernel.name)
        ]
        print(f"{len(matching_kernels):3} kernels match {pattern}")
        if not matching_kernels:
            yield f"no kernel matches {pattern}"
        for kernel in matching_kernels:
            yield from (f"{kernel} has no {opcode}" for opcode in opcodes if not kernel.has_opcode(opcode))


def count_written_registers(opcode: str) -> int:
    if re.search(r"\.(128|4)$", opcode):
        return 4
    return 2 if re.search(r"\.(64|WIDE)", opcode) else 1


def check_register_operands(kernel: Kernel) -> Iterator[str]:
    """Checks a kernel that converts the next K tile's weights while wgmmas read the current ones from registers.

    The simulator runs PTX, so it cannot detect that ptxas allocated the same registers to both.
    """
    operand_registers: set[int] = set()
    wgmma_count = overlapped_load_count = 0
    for instruction in kernel.instructions:
        text = instruction.text[instruction.text.index(instruction.opcode) :]  # without the predicate
        if wgmma := re.match(r"HGMMA\S* R\d+, R(\d+)", text):
            operand_registers |= set(range(int(wgmma[1]), int(wgmma[1]) + 4))
            wgmma_count += 1
        elif text.startswith("WARPGROUP.DEPBAR"):
            if wgmma_count % WGMMAS_PER_K_TILE:
                yield f"{kernel} waits for a wgmma within a K tile"
            operand_registers, wgmma_count = set(), 0
        elif operand_registers and (destination := re.match(r"\S+ R(\d+)", text)):
            overlapped_load_count += instruction.opcode.startswith("LDS")
            first_register = int(destination[1])
            if operand_registers & set(
                range(first_register, first_register + count_written_registers(instruction.opcode))
            ):
                yield f"{kernel} overwrites the operand of a wgmma in flight: {text}"
    if not overlapped_load_count:
        yield f"{kernel} loads no weights while a wgmma is in flight"


def check_kernel(kernel: Kernel) -> Iterator[str]:
    if kernel.has_opcode(FLOAT_ATOMIC):
        yield f"{kernel} has a floating-point atomic"
    if kernel.name.startswith("sm90_kernel") and kernel.has_opcode(r"(STL|LDL)\b"):
        yield f"{kernel} uses local memory"
    # When ptxas serializes wgmmas, every wait is for all groups, and none leaves one group in flight.
    if re.match(SHARED_WEIGHT_KERNEL, kernel.name) and "WARPGROUP.DEPBAR.LE gsb0, 0x1" not in kernel.listing:
        yield f"{kernel} keeps no wgmma in flight"
    if re.match(REGISTER_WEIGHT_KERNEL, kernel.name):
        yield from check_register_operands(kernel)
    if re.match(QUANTIZED_WGMMA_KERNEL, kernel.name):
        wait_count = kernel.listing.count("WARPGROUP.DEPBAR")
        if QUANTIZED_WGMMAS_PER_K_TILE * wait_count > kernel.listing.count("HGMMA"):
            yield f"{kernel} waits for a wgmma within a K tile"


def check_instructions(kernels: list[Kernel]) -> Iterator[str]:
    """Yields an error message for each failed check."""
    yield from check_required_opcodes(kernels)
    for kernel in kernels:
        yield from check_kernel(kernel)


def check_build_log(build_log: str) -> Iterator[str]:
    """Yields each line of `build_log` in which ptxas reports a loss of performance."""
    return (line for line in build_log.splitlines() if re.search(PTXAS_WARNING, line))
