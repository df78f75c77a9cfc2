"""Compares the opcode histograms and resources of the kernels in two builds."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from difflib import get_close_matches

from disassembly import Kernel

# pair_kernels tries these key functions in order, so that a renamed kernel is still paired with its baseline.
PAIRING_KEYS: list[Callable[[Kernel], Hashable]] = [
    lambda kernel: kernel.name,
    lambda kernel: (kernel.name.partition("<")[0], *sorted(kernel.opcodes)),
    lambda kernel: tuple(sorted(kernel.opcodes)),
]


def pair_kernels(baseline: list[Kernel], candidate: list[Kernel]) -> Iterator[tuple[Kernel | None, Kernel | None]]:
    """Pairs the kernels of one architecture by PAIRING_KEYS, then by the most similar name, and the rest with None."""
    baseline, candidate = list(baseline), list(candidate)
    for get_key in PAIRING_KEYS:
        candidate_keys = [get_key(kernel) for kernel in candidate]
        for kernel in list(baseline):
            if (key := get_key(kernel)) in candidate_keys:
                index = candidate_keys.index(key)
                del candidate_keys[index]
                baseline.remove(kernel)
                yield kernel, candidate.pop(index)
    for kernel in baseline:
        names = [other.name for other in candidate]
        similar_names = get_close_matches(kernel.name, names, n=1)
        yield kernel, candidate.pop(names.index(similar_names[0])) if similar_names else None
    yield from ((None, kernel) for kernel in candidate)


def describe_difference(baseline: Kernel | None, candidate: Kernel | None) -> str:
    """Describes how `candidate` differs from `baseline`. Returns "" for equal opcode histograms and resources."""
    if baseline is None:
        return f"{candidate}: only in the candidate"
    if candidate is None:
        return f"{baseline}: only in the baseline"
    differences = []
    if baseline.resources != candidate.resources:
        differences.append(f"{baseline.resources} -> {candidate.resources}")
    deltas = Counter(candidate.opcodes)
    deltas.subtract(baseline.opcodes)
    if changes := [f"{opcode} {delta:+}" for opcode, delta in sorted(deltas.items()) if delta]:
        differences.append(f"{len(baseline.opcodes)} -> {len(candidate.opcodes)} instructions: {', '.join(changes)}")
    title = str(candidate) if baseline.name == candidate.name else f"{baseline} -> {candidate.name}"
    return "\n  ".join([title, *differences]) if differences else ""


def compare_builds(baseline: list[Kernel], candidate: list[Kernel]) -> Iterator[str]:
    """Prints a summary for each architecture, and yields a description of each kernel that differs."""
    for architecture in sorted({kernel.architecture for kernel in baseline + candidate}):
        builds = (
            [kernel for kernel in build if kernel.architecture == architecture] for build in (baseline, candidate)
        )
        pairs = list(pair_kernels(*builds))
        differences = list(filter(None, (describe_difference(*pair) for pair in pairs)))
        same_order_count = sum(bool(old and new and old.opcodes == new.opcodes) for old, new in pairs)
        print(
            f"sm_{architecture}: {len(pairs) - len(differences)} of {len(pairs)} kernels have equal opcode histograms "
            f"and resources; {same_order_count} have the same opcode sequence"
        )
        yield from differences
