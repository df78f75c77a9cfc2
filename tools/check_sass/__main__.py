"""Checks, compares and prints the SASS of the CUDA kernels. Its figures are instruction counts, not timings.

It needs cuobjdump, nvdisasm and c++filt on PATH, a CUDA 13 build with -lineinfo, and no GPU.
"""

import argparse
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from bounds import check_bounds
from comparison import compare_builds
from control_flow import find_hot_path
from disassembly import INSTRUCTION_BYTES, Kernel, load_kernels
from inspection import print_header, print_loops, print_path
from instruction_checks import check_build_log, check_instructions
from loop_metrics import measure_kernels, needs_source_lines

MAINLOOP_OPCODES = r"HGMMA|HMMA|UTMA|LDGSTS|LDSM|STSM"


def load_selected_kernels(path: Path, options: argparse.Namespace, *, is_annotated: bool = False) -> list[Kernel]:
    def is_selected(architecture: str, name: str) -> bool:
        return bool(re.match(options.arch, architecture) and re.search(options.kernel, name))

    kernels = load_kernels(path, is_selected, lambda *_: is_annotated)
    if not kernels:
        sys.exit(f"no kernel in {path} matches --arch={options.arch!r} and --kernel={options.kernel!r}")
    return kernels


def run_check(options: argparse.Namespace) -> list[str]:
    # Every kernel is needed, since none may have a floating-point atomic.
    kernels = load_kernels(options.module, lambda *_: True, needs_source_lines)
    errors = [*check_instructions(kernels), *check_bounds(measure_kernels(kernels))]
    if options.build_log:
        errors += check_build_log(options.build_log.read_text())
    return errors


def run_compare(options: argparse.Namespace) -> list[str]:
    return list(
        compare_builds(*(load_selected_kernels(path, options) for path in (options.baseline, options.candidate)))
    )


def run_inspection(options: argparse.Namespace) -> list[str]:
    for kernel in load_selected_kernels(options.module, options, is_annotated=options.command != "kernels"):
        print_header(kernel)
        if options.command == "loops":
            print_loops(kernel, options.opcode, options.prefer, options.avoid)
        elif options.command == "path":
            span = options.first, options.last
            print_path(kernel, find_hot_path(kernel.instructions, span, options.prefer, options.avoid))
        elif options.command == "dump":
            print_path(kernel, kernel.instructions[options.first : options.last + 1])
    return []


def parse_instruction_index(address: str) -> int:
    return int(address, 16) // INSTRUCTION_BYTES


def parse_options() -> argparse.Namespace:
    module = argparse.ArgumentParser(add_help=False)
    module.add_argument("module", type=Path, help="a .so or .cubin file")
    filters = argparse.ArgumentParser(add_help=False)
    filters.add_argument("--arch", default="", help="a regular expression for the architecture, such as 90a")
    filters.add_argument("--kernel", default="", help="a regular expression for the kernel's name")
    patterns = argparse.ArgumentParser(add_help=False)
    patterns.add_argument("--prefer", default=MAINLOOP_OPCODES, help="a hot path has the most matches of this pattern")
    patterns.add_argument("--avoid", help="and the fewest of this one; both are searched in 'text @ file:line ...'")
    addresses = argparse.ArgumentParser(add_help=False)
    for name in ("first", "last"):
        addresses.add_argument(name, type=parse_instruction_index, help=f"the {name} instruction's hexadecimal address")

    parser = argparse.ArgumentParser(prog="python tools/check_sass", description=__doc__)
    parser.set_defaults(run=run_inspection)
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    check = add_command("check", parents=[module], help="run every check on a module that includes sm_75 and sm_90a")
    check.add_argument("--build-log", type=Path, help="also fail on ptxas's performance warnings in this verbose log")
    check.set_defaults(run=run_check)
    compare = add_command("compare", parents=[filters], help="compare two builds' opcode histograms and registers")
    compare.add_argument("baseline", type=Path)
    compare.add_argument("candidate", type=Path)
    compare.set_defaults(run=run_compare)
    add_command("kernels", parents=[module, filters], help="print code size, registers, stack and shared memory")
    loops = add_command("loops", parents=[module, filters, patterns], help="print each loop's hot path")
    loops.add_argument("--opcode", default="", help="only loops with an opcode that matches this regular expression")
    add_command("path", parents=[module, addresses, filters, patterns], help="print the hot path between two addresses")
    add_command("dump", parents=[module, addresses, filters], help="print all instructions between two addresses")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    sys.exit("\n".join(options.run(options)) or None)


if __name__ == "__main__":
    main()
