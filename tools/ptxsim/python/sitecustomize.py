"""Installs ptxsim_jax right after the program imports jax."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _JaxImportHook:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "jax" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                import ptxsim_jax

                ptxsim_jax.install()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _JaxImportHook())
