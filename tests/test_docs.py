"""Runs the manual's code samples, and checks that its API reference matches the docstrings."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jaxgemm
from jaxgemm.__main__ import main
from jaxgemm._tuning import command

ROOT = Path(__file__).parents[1]


def read_samples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python(*arguments, directory):
    """Runs Python in a subprocess, since a code sample may change JAX's configuration."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    process = subprocess.run(
        [sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if read_samples(page)], ids=lambda page: page.name)
def test_samples_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text("\n".join(read_samples(page)))
    run_python(script, directory=tmp_path)


def test_multihost_commands_run():
    (script,) = read_samples(ROOT / "docs/sharding.md", "sh")
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = script.replace("12355", str(server.getsockname()[1]))
    script = script.replace("python ", f"timeout 300 {shlex.quote(sys.executable)} ")
    process = subprocess.run(["bash", "-ec", f"{script}wait $!"], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "4 devices in 2 processes" in process.stdout


def test_tuning_commands_are_accepted(tmp_path, monkeypatch, capsys):
    """The documented shapes are too large to time in a test, so make_trials is stubbed out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "make_trials", lambda *_: [])
    (script,) = read_samples(ROOT / "docs/tuning.md", "sh")
    for line in script.splitlines():
        arguments = shlex.split(line.removeprefix("python -m jaxgemm"), comments=True)
        assert main(arguments) == 0
        assert "[1/" in capsys.readouterr().out


def test_sample_tuning_file_is_read(tmp_path):
    (text,) = read_samples(ROOT / "docs/tuning.md", "json")
    (device_kind,) = json.loads(text)["devices"]
    path = tmp_path / "tuning.json"
    path.write_text(text.replace(device_kind, "another device"))
    with pytest.warns(UserWarning, match="It was tuned for: 'another device'"):
        jaxgemm.use_tuning(path)


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            assert anchor in read_anchors(target), target.name


def test_api_reference_is_current(tmp_path):
    generated_text = run_python(ROOT / "scripts/write_api_reference.py", directory=tmp_path)
    assert generated_text == (ROOT / "docs/api.md").read_text(), (
        "run: python scripts/write_api_reference.py > docs/api.md"
    )


def test_self_check_reports_each_op(tmp_path):
    report = run_python("-m", "jaxgemm", directory=tmp_path)
    assert re.findall(r"^(\w+) +ok ", report, re.MULTILINE) == [
        "grouped_matmul",
        "bmm",
        "batch_fc",
        "swiglu",
        "moe_mlp",
    ]
