"""Every public name stands in docs/reference.md, and its docstring has an example that gives what it shows."""

import doctest
import importlib
import inspect
import re

import pytest
import torch
import torch.distributed as dist

import apogee
from support.machine import ROOT


def public(module):
    """The module and all that its `__all__` leads to, by full name."""
    found = {module.__name__: module}
    for name in module.__all__:
        value = getattr(module, name)
        found.update(public(value) if inspect.ismodule(value) else {f"{module.__name__}.{name}": value})
    return found


PUBLIC = public(apogee)


def test_the_reference_lists_the_public_names_and_no_others():
    page, listed = (ROOT / "docs/reference.md").read_text(encoding="utf-8"), []
    for kind, name in re.findall(r"^\.\. auto(\w+):: (\S+)$", page, re.MULTILINE):
        if kind == "module":
            module = name
        listed.append(name if kind == "module" else f"{module}.{name}")
    assert sorted(listed) == sorted(PUBLIC)


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if not inspect.ismodule(value)])
def test_the_docstrings_example(name):
    module = importlib.import_module(name.rpartition(".")[0])
    names = dict({each: getattr(module, each) for each in module.__all__}, torch=torch, dist=dist, amp=apogee.amp)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", names, name, None, None)
    assert any(line.want for line in example.examples), "no example shows a result"
    assert doctest.DocTestRunner(verbose=False, optionflags=doctest.IGNORE_EXCEPTION_DETAIL).run(example).failed == 0
