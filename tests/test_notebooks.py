"""Executes the notebooks at small sizes. Their own cells assert that the results are correct."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOK_DIRECTORY = Path(__file__).parent.parent / "notebooks"
PLOT_COUNTS = {"quick_start": 0, "train_language_model": 2, "benchmark": 2, "pretrained_model": 2}


def get_code_cells(notebook):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]


def read_code_cells(name):
    return get_code_cells(json.loads((NOTEBOOK_DIRECTORY / f"{name}.ipynb").read_text()))


def assert_complete(cells, name):
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert not [output for output in outputs if output["output_type"] == "error"]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == PLOT_COUNTS[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PLOT_COUNTS if name != "pretrained_model"])  # it downloads 2.7 GB
def test_notebook_runs(name, monkeypatch):
    requirements = json.loads(re.search(r"REQUIREMENTS = (.*)", "".join(read_code_cells(name)[0]["source"]))[1])
    modules = [requirement.partition(">")[0] for requirement in requirements]
    nbclient, nbformat, *_ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel", *modules])
    monkeypatch.setenv("JAXGEMM_NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # a test must not install anything
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK_DIRECTORY / f"{name}.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": NOTEBOOK_DIRECTORY}}).execute()
    assert_complete(get_code_cells(notebook), name)


@pytest.mark.parametrize("name", [path.stem for path in sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))])
def test_stored_outputs_come_from_a_whole_run(name):
    cells = read_code_cells(name)
    assert_complete(cells, name)
    # Warnings and pip's messages contain the paths of the machine that ran the notebook.
    assert not cells[0]["outputs"]
    assert not [output for cell in cells for output in cell["outputs"] if output.get("name") == "stderr"]


def test_notebooks_install_in_the_same_way():
    assert (
        len({re.sub(r"REQUIREMENTS = .*", "", "".join(read_code_cells(name)[0]["source"])) for name in PLOT_COUNTS})
        == 1
    )
