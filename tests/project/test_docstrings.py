"""`help()` is enough: each public name states its arguments and result, and has an example that runs."""

import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import bqcp

ROOT = Path(__file__).parents[2]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "bqcp").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


def public_callables():
    for name in bqcp.__all__:
        value = getattr(bqcp, name)
        yield name, value
        for key, member in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
            if not key.startswith("_") and member.__module__.startswith("bqcp"):
                yield f"{name}.{key}", member


@pytest.mark.parametrize(("name", "value"), [pytest.param(*pair, id=pair[0]) for pair in public_callables()])
def test_a_public_docstring_gives_arguments_result_and_example(name, value):
    text, signature = inspect.getdoc(value) or "", inspect.signature(value)
    described = re.findall(r"^    \**(\w[\w, ]*):", text.partition("Args:")[2], re.MULTILINE)
    arguments = {argument for argument in signature.parameters if argument != "self" and argument[0] != "_"}
    assert arguments - set(re.split(r"[, ]+", " ".join(described))) == set()
    if inspect.isfunction(value) and signature.return_annotation not in (None, "None"):
        assert "Returns:" in text
    assert ">>> " in text


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_in_docstrings_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(import_module(module), optionflags=flags, verbose=False)
    plt.close("all")
    assert result.attempted and not result.failed
