"""The manual's snippets and links. A `python` block stands alone, and asserts what it shows."""

import ast
import re

import pytest

from support.machine import ROOT, needs_half_on_this_device
from support.manual import snippets

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKS = {"fp16_utils.md": needs_half_on_this_device}


@pytest.mark.parametrize(
    "page, code",
    [
        pytest.param(page, code, id=f"{page.name}-{index}", marks=MARKS.get(page.name, ()))
        for page in PAGES
        for index, code in enumerate(snippets(page, "python"))
    ],
)
def test_a_snippet_gives_what_it_asserts(page, code):
    if page.name == "patching.md" and "import transformers" in code:
        pytest.skip("clients/test_patch.py runs it")
    tree = ast.parse(code)
    assert page.name == "README.md" or any(isinstance(node, ast.Assert) for node in ast.walk(tree))
    exec(compile(tree, page.name, "exec"), {"__name__": "__main__"})


def test_snippets_that_need_more_than_torch_are_run_elsewhere():
    """By clients/test_megatron.py, and by `follow_the_manual` in support/sharded_training.py."""
    counts = {page.name: len(snippets(page, "py")) for page in PAGES if snippets(page, "py")}
    assert counts == {"compatibility.md": 1, "dtensor.md": 2}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
