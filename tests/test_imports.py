"""The package's import graph is acyclic, and released pickles still resolve their classes."""

import ast
import graphlib
import pickle
from collections import defaultdict
from pathlib import Path

import pytest

import jaxgemm

PACKAGE_DIRECTORY = Path(jaxgemm.__file__).parent


def read_import_graph(package_directory):
    """Maps each module to those that it imports, including inside functions and `TYPE_CHECKING` blocks.

    A module is a tuple of its path components, so a package's own module ends with "__init__".
    """
    paths = {
        path.relative_to(package_directory.parent).with_suffix("").parts: path
        for path in package_directory.rglob("*.py")
    }

    def find_module(name):
        return next((module for module in (name, (*name, "__init__")) if module in paths), None)

    def list_imports(module):
        for node in ast.walk(ast.parse(paths[module].read_text())):
            if isinstance(node, ast.Import):
                yield from (find_module(tuple(alias.name.split("."))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = module[: -node.level] if node.level else ()
                source = (*parent, *(node.module.split(".") if node.module else ()))
                yield from (find_module((*source, alias.name)) or find_module(source) for alias in node.names)

    return {module: set(list_imports(module)) - {None} for module in paths}


def collapse_subpackages(graph):
    """Replaces each edge's endpoints by their ancestors directly below the endpoints' lowest common package."""
    collapsed_graph = defaultdict(set)
    for importer, dependencies in graph.items():
        for dependency in dependencies - {importer}:
            depth = next(index for index, (a, b) in enumerate(zip(importer, dependency, strict=False), 1) if a != b)
            collapsed_graph[importer[:depth]].add(dependency[:depth])
    return collapsed_graph


def find_cycle(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return [".".join(module) for module in error.args[1]]
    return None


def write_package(directory, sources):
    for name, source in sources.items():
        path = directory / "package" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return directory / "package"


def test_no_cycle_between_modules():
    graph = read_import_graph(PACKAGE_DIRECTORY)
    assert ("jaxgemm", "_ops", "grouped_matmul") in graph["jaxgemm", "__init__"]
    assert find_cycle(graph) is None


def test_no_cycle_between_subpackages():
    assert find_cycle(collapse_subpackages(read_import_graph(PACKAGE_DIRECTORY))) is None


def test_transforms_do_not_import_gates_or_specific_operations():
    dependencies = collapse_subpackages(read_import_graph(PACKAGE_DIRECTORY))["jaxgemm", "_transforms"]
    assert ("jaxgemm", "_backends") in dependencies
    assert not dependencies & {("jaxgemm", name) for name in ("_gate", "_primitives", "_ops")}


@pytest.mark.parametrize("statement", ["from . import a", "from .a import value", "import package.a"])
def test_cycle_through_function_level_import_is_detected(tmp_path, statement):
    sources = {"a.py": "from . import b", "b.py": f"def load():\n    {statement}"}
    assert set(find_cycle(read_import_graph(write_package(tmp_path, sources)))) == {"package.a", "package.b"}


def test_subpackage_cycle_without_module_cycle_is_detected(tmp_path):
    sources = {"a/x.py": "from ..b import x", "a/y.py": "", "b/x.py": "from ..a import y"}
    graph = read_import_graph(write_package(tmp_path, sources))
    assert find_cycle(graph) is None
    assert set(find_cycle(collapse_subpackages(graph))) == {"package.a", "package.b"}


@pytest.mark.parametrize(
    ("module", "name"),
    [("jaxgemm._quantized", "Quantized"), ("jaxgemm._gate", "Gate"), ("jaxgemm._ops.routing", "Routing")],
)
def test_class_paths_in_released_pickles_resolve(module, name):
    class_reference = pickle.GLOBAL + f"{module}\n{name}\n".encode() + pickle.STOP
    assert pickle.loads(class_reference) is getattr(jaxgemm, name)
