"""Prints a kernel's size, loops and paths."""

import re
from collections import Counter

from control_flow import find_hot_path, find_loops
from disassembly import INSTRUCTION_BYTES, Instruction, Kernel


def print_header(kernel: Kernel) -> None:
    code_size_kib = len(kernel.opcodes) * INSTRUCTION_BYTES / 1024
    print(f"{kernel}: {len(kernel.opcodes)} instructions, {code_size_kib:.0f} KiB, {kernel.resources}")


def summarize_path(path: list[Instruction], mnemonic_count: int) -> str:
    """Formats the length, total stall count and `mnemonic_count` most frequent mnemonics of `path`.

    The total stall count is the cycle count of one warp running alone, if no scoreboard wait blocks it.
    """
    histogram = Counter(instruction.opcode.partition(".")[0] for instruction in path)
    counts = " ".join(f"{mnemonic}={count}" for mnemonic, count in histogram.most_common(mnemonic_count))
    return f"{len(path)} instructions, {sum(instruction.stall_count for instruction in path)} stalls: {counts}"


def print_loops(kernel: Kernel, opcode: str, preferred: str, avoided: str | None) -> None:
    """Prints the address range and hot path of each loop that has an instruction matching `opcode`."""
    instructions = kernel.instructions
    for first, last in find_loops(instructions):
        if any(re.search(opcode, loop_opcode) for loop_opcode in kernel.opcodes[first : last + 1]):
            addresses = f"{instructions[first].address:x}-{instructions[last].address:x}"
            source = " ".join(instructions[last].source.split()[:2])
            summary = summarize_path(find_hot_path(instructions, (first, last), preferred, avoided), 12)
            print(f"  {addresses} [{source}] span {last - first + 1}, path {summary}")


def print_path(kernel: Kernel, path: list[Instruction]) -> None:
    """Prints each instruction's address, stall count, text and innermost two CUDA source lines."""
    for instruction in path:
        text = instruction.text[:84]
        if instruction.branch_target is not None:
            text += f" -> {kernel.instructions[instruction.branch_target].address:x}"
        frames = [frame for frame in instruction.source.split() if re.search(r"\.cuh?:", frame)]
        print(f"  {instruction.address:5x} {instruction.stall_count:2} {text:84} {' '.join(frames[:2])}")
    print(f"  {summarize_path(path, 24)}")
