"""Disassembles the kernels of a module or cubin, with one nvdisasm run for each cubin."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

INSTRUCTION_BYTES = 16
# One alternative for each kind of line that nvdisasm prints within a kernel.
LISTING_LINE = re.compile(
    r"^[ \t]*(?:/\*(?P<address>[0-9a-f]{4,})\*/ +(?P<text>[^;\n]*);"
    r"|(?P<label>\.L_x_\d+):"
    r'|//## File "(?P<path>[^"]+)", line (?P<line>\d+)'
    r"|/\* 0x(?P<high_word>[0-9a-f]{16}) \*/)",
    re.MULTILINE,
)


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, as in LDG.E.128
    text: str
    source: str  # "file:line" for each inlined frame, innermost first; empty without annotations
    is_conditional: bool
    stall_count: int = 0  # 0 without annotations
    branch_target: int | None = None  # an instruction index


class Resources(NamedTuple):
    register_count: int
    stack_bytes: int
    static_shared_bytes: int

    def __str__(self) -> str:
        return f"{self.register_count} registers, {self.stack_bytes} B stack, {self.static_shared_bytes} B shared"


@dataclass
class Kernel:
    architecture: str  # as in "90a"
    name: str  # demangled, without namespaces and parameters
    resources: Resources
    listing: str

    def __str__(self) -> str:
        return f"sm_{self.architecture} {self.name}"

    @property
    def compute_capability(self) -> int:
        return int(self.architecture.rstrip("af"))

    @cached_property
    def instructions(self) -> list[Instruction]:
        return parse_instructions(self.listing)

    @cached_property
    def opcodes(self) -> list[str]:
        """The opcode of each instruction, which is much faster to extract than `instructions`."""
        return re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ +)?([\w.]+)", self.listing)

    def has_opcode(self, pattern: str) -> bool:
        """Whether `pattern` matches at the start of any opcode."""
        return any(re.match(pattern, opcode) for opcode in set(self.opcodes))


# A predicate on a kernel's architecture and name.
KernelPredicate = Callable[[str, str], bool]


def run_command(*command: str | Path, directory: str | None = None) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, cwd=directory).stdout


def parse_instructions(listing: str) -> list[Instruction]:
    instructions: list[Instruction] = []
    label_indices = {}
    # Consecutive source lines form one inline stack, which applies to every instruction up to the next stack.
    frames: list[str] = []
    source = ""
    for match in LISTING_LINE.finditer(listing):
        if match["address"]:
            if frames:
                source, frames = " ".join(frames), []
            text = match["text"].rstrip()
            is_predicated = text.startswith("@")
            opcode = text.split(maxsplit=2)[1 if is_predicated else 0]
            is_conditional = is_predicated or (opcode.startswith("BRA") and "," in text)
            instructions.append(Instruction(int(match["address"], 16), opcode, text, source, is_conditional))
        elif match["label"]:
            label_indices[match["label"]] = len(instructions)
        elif match["path"]:
            frames.append(f"{match['path'].rpartition('/')[2]}:{match['line']}")
        else:
            # The stall count is bits 41 to 44 of the instruction's high 64-bit word.
            instructions[-1] = instructions[-1]._replace(stall_count=int(match["high_word"], 16) >> 41 & 15)

    for index, instruction in enumerate(instructions):
        if instruction.opcode.startswith("BRA") and (label := re.search(r"\.L_x_\d+", instruction.text)):
            instructions[index] = instruction._replace(branch_target=label_indices.get(label[0]))
    return instructions


def shorten_name(demangled_name: str) -> str:
    name = re.sub(r"^void |\(anonymous namespace\)::|\b[a-z]\w*::", "", demangled_name)
    return name[: name.rindex("(")]


def disassemble_cubin(cubin: Path, is_selected: KernelPredicate, needs_annotations: KernelPredicate) -> list[Kernel]:
    # cuobjdump names each extracted cubin SOURCE.sm_ARCHITECTURE.cubin, and ptxas records its own options in it.
    architecture = re.search(r"\.sm_(\w+)\.cubin$", cubin.name) or re.search(
        r"sm_(\d+[af]?)\b", cubin.read_text("latin-1")
    )
    if not architecture:
        raise ValueError(f"cannot determine the architecture of {cubin}: name it NAME.sm_ARCHITECTURE.cubin")
    resource_usage = run_command("cuobjdump", "-res-usage", cubin)
    entries = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", resource_usage)
    if not entries:
        return []
    demangled_names = run_command("c++filt", *(entry[0] for entry in entries)).splitlines()
    kernels = {
        symbol: Kernel(architecture[1], shorten_name(name), Resources(*map(int, resource_counts)), listing="")
        for (symbol, *resource_counts), name in zip(entries, demangled_names, strict=True)
    }
    kernels = {symbol: kernel for symbol, kernel in kernels.items() if is_selected(kernel.architecture, kernel.name)}
    if not kernels:
        return []

    is_annotated = any(needs_annotations(kernel.architecture, kernel.name) for kernel in kernels.values())
    listing = run_command("nvdisasm", "-c", *(["-gi", "-hex"] if is_annotated else []), cubin)
    sections = {section[: section.index(" ")]: section for section in re.split(r"\n//-+ \.text\.", listing)[1:]}
    for symbol, kernel in kernels.items():
        kernel.listing = sections[symbol]
    return list(kernels.values())


def load_kernels(path: Path, is_selected: KernelPredicate, needs_annotations: KernelPredicate) -> list[Kernel]:
    """Returns the kernels in the module or cubin `path` that satisfy `is_selected`, and skips cubins that have none.

    Source lines and stall counts make a listing 20 times as long, so only a cubin with a kernel that satisfies
    `needs_annotations` has them.
    """
    disassemble = partial(disassemble_cubin, is_selected=is_selected, needs_annotations=needs_annotations)
    if path.suffix == ".cubin":
        return disassemble(path)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        run_command("cuobjdump", "-xelf", "all", path.resolve(), directory=directory)
        cubins = sorted(Path(directory).glob("*.cubin"))
        return [kernel for kernels in executor.map(disassemble, cubins) for kernel in kernels]
