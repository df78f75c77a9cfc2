"""Prints the API reference from the docstrings: python scripts/write_api_reference.py > docs/api.md"""

import inspect
import re
import textwrap
from types import ModuleType
from typing import Any

import jaxgemm
import jaxgemm.checkpoints


def format_signature(name: str, value: Any) -> str:
    parameters = str(
        inspect.Signature([p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values()])
    )
    return textwrap.fill(name + parameters.replace(repr(jaxgemm.Gate()), "Gate()"), 100, subsequent_indent="    ")


def convert_to_markdown(docstring: str) -> str:
    text = re.sub(r"^(Args|Attributes):\n", r"**\1**\n\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^Returns:\n +", "**Returns** ", text, flags=re.MULTILINE)
    text = re.sub(r"^    (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def print_module_reference(module: ModuleType) -> None:
    print(f"\n## {module.__name__}\n\n{inspect.getdoc(module)}")
    jax_aliases = []
    for name in module.__all__:
        value = getattr(module, name)
        defining_module = getattr(value, "__module__", "")
        if defining_module.startswith("jaxgemm"):
            description = convert_to_markdown(inspect.getdoc(value) or "")
            print(f"\n### {name}\n\n```text\n{format_signature(name, value)}\n```\n\n{description}")
        elif defining_module.startswith("jax"):
            jax_aliases.append(f"`{name}` is `{value.__name__}`")
    if jax_aliases:
        print(f"\n### JAX's own functions\n\n{textwrap.fill(', '.join(jax_aliases), 120)}.")


if __name__ == "__main__":
    print("# API reference\n\nWritten from the docstrings by `scripts/write_api_reference.py`.")
    print_module_reference(jaxgemm)
    print_module_reference(jaxgemm.blas)
    print_module_reference(jaxgemm.checkpoints)
