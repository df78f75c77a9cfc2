#!/usr/bin/env bash
# Tests and times jaxgemm on a GPU, with python3 or $PYTHON. See --help.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"
