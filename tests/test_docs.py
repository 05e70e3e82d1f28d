"""The examples in the README and the docs run, and their links lead somewhere."""

import re
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote

import pytest

import gradwire as gw

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|(?:src|href)=\"([^\"]+)\"")


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Padded, so that a traceback gives the line of the page. `python no-run` is left out."""
    text = text_of(page)
    return [
        "\n" * text.count("\n", 0, fence.start(3)) + textwrap.dedent(fence[3])
        for fence in FENCE.finditer(text)
        if fence[2].strip() == "python"
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    # A real module, since dataclasses and pickle look a class's module up by name.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for source in examples(page):
        exec(compile(source, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text_of(page)))
    broken = []
    for link in map("".join, LINK.findall(prose)):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            broken.append(link)
    assert not broken


def test_the_reference_covers_every_public_name():
    text = text_of(ROOT / "docs" / "api.md")
    assert not [name for name in gw.__all__ if not re.search(rf"`{name}\b", text)]
