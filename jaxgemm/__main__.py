"""`python -m jaxgemm` checks the installation, and `python -m jaxgemm tune` selects the fastest kernel configs."""

import argparse
import sys
from collections.abc import Sequence

from ._self_check import check_installation
from ._tuning import command


def main(arguments: Sequence[str] | None = None) -> int:
    description = "With no command: prints the installed versions, tests each op and explains how to fix any problem."
    parser = argparse.ArgumentParser(prog="python -m jaxgemm", description=description)
    commands = parser.add_subparsers(dest="command")
    tune_parser = commands.add_parser("tune", help=command.SUMMARY, description=command.SUMMARY)
    command.add_arguments(tune_parser)

    options = parser.parse_args(arguments)
    if options.command is None:
        return check_installation()
    try:
        return command.run_command(options)
    except command.UsageError as error:
        tune_parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
