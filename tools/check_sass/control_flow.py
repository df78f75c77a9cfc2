"""Finds loops and paths in a kernel's instructions."""

import re
from collections.abc import Iterable

from disassembly import Instruction

# The indices of the first and last instructions of a range, both inclusive.
Span = tuple[int, int]

PREFERRED_COST = -1e4
AVOIDED_COST = 1e7


def count_opcodes(pattern: str, instructions: Iterable[Instruction]) -> int:
    """Returns the number of `instructions` whose opcode starts with a match of `pattern`."""
    regex = re.compile(pattern)
    return sum(bool(regex.match(instruction.opcode)) for instruction in instructions)


def find_backward_branches(instructions: list[Instruction]) -> list[Span]:
    """Returns the span from the target of each backward branch to that branch."""
    targets = (instruction.branch_target for instruction in instructions)
    return [(target, index) for index, target in enumerate(targets) if target is not None and target < index]


def find_loops(instructions: list[Instruction]) -> list[Span]:
    """Returns the longest span for each loop header, in address order.

    ptxas moves spin waits out of line, after the last EXIT, so their branches back into the kernel are not loops.
    """
    last_indices = {}
    for first, last in find_backward_branches(instructions):
        preceding_text = " ".join(instruction.text for instruction in instructions[last - 3 : last])
        if last - first > 3 and not re.search(r"TRYWAIT|ENDCOLLECTIVE", preceding_text):
            last_indices[first] = last
    return sorted(last_indices.items())


def find_hot_path(
    instructions: list[Instruction], span: Span, preferred: str, avoided: str | None = None
) -> list[Instruction]:
    """Returns the shortest path through `span` with the fewest matches of `avoided` and the most of `preferred`.

    Both patterns are searched in "text @ file:line ...". Inner loops are taken once, and predicates are not evaluated,
    so the path's length is a lower bound. The result is empty if no path exists.
    """
    first, last = span
    # For each reachable instruction: its minimum cost, and its predecessor on that path.
    best_paths: dict[int, tuple[float, int | None]] = {first: (0, None)}
    for index in range(first, last):
        if index not in best_paths:
            continue
        instruction = instructions[index]
        annotated_text = f"{instruction.text} @ {instruction.source} "
        cost = best_paths[index][0] + 1
        if re.search(preferred, annotated_text):
            cost += PREFERRED_COST
        if avoided and re.search(avoided, annotated_text):
            cost += AVOIDED_COST
        successors = []
        if instruction.is_conditional or not instruction.opcode.startswith(("BRA", "EXIT", "RET", "BPT")):
            successors.append(index + 1)
        if instruction.branch_target is not None and index < instruction.branch_target <= last:
            successors.append(instruction.branch_target)
        for successor in successors:
            if successor not in best_paths or cost < best_paths[successor][0]:
                best_paths[successor] = cost, index

    path = []
    path_index = last if last in best_paths else None
    while path_index is not None:
        path.append(instructions[path_index])
        path_index = best_paths[path_index][1]
    return path[::-1]
