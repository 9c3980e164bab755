"""The manual's examples run, its commands exist, and its links lead somewhere."""

import re
import shlex

import numpy as np
import pytest
import typer.main

from tests.compatibility import api
from tests.compatibility.manuals import PAGES, blocks, downloads, python_of, stored
from vkpte.cli import app, reference


def with_python():
    for page in PAGES:
        if code := python_of(page.read_text()):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] * downloads(code))


@pytest.mark.parametrize("page", list(with_python()))
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(compile(python_of(page.read_text()), page.name, "exec"), names)
    if page.name == "README.md":
        np.testing.assert_allclose(names["y"], names["model"](names["x"]).detach(), atol=1e-5)


def test_the_command_reference_is_current():
    (page,) = (page for page in PAGES if page.name == "cli.md")
    assert page.read_text() == reference.render(), "see the comment at the top of the page"


def test_whatever_a_manual_imports_is_pinned():
    today = [python_of(page.read_text()) for page in PAGES]
    code = "\n".join([*today, *(path.read_text() for path in stored())])
    ours = r"^from ((?:serialization|runtime_shim|vulkan_backend|vkpte)\S*) import ([\w, ]+)"
    imports = re.findall(ours, code, re.MULTILINE)
    used = {f"{module}.{name.strip()}" for module, names in imports for name in names.split(",")}
    assert len(used) > 10
    assert used <= api.describe().keys()


def test_every_command_line_parses():
    scripts = (
        block.replace("\\\n", " ") for page in PAGES for block in blocks(page.read_text(), "sh")
    )
    lines = [line for script in scripts for line in re.findall(r"\bvkpte (.*)", script)]
    assert len(lines) > 10
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs, f"{name}#{anchor}"
