"""Every line of interface.txt is a promise to users. Add lines; never change or remove one."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import click

import bqcp
from bqcp.cli import main

PINNED = Path(__file__).with_name("interface.txt")
# The classes that public calls return, wherever they are defined.
RETURNED = [
    "Best",
    "BoxSets",
    "Certificate",
    "Coverage",
    "Diagnostics",
    "Distributions",
    "Forecast",
    "Integral",
    "IntervalSets",
    "LabelSets",
    "LogIntegral",
    "LossPosterior",
    "Outputs",
    "PathRecord",
    "Report",
    "RiskCurve",
    "Score",
    "Slab",
    "Status",
    "Stream",
    "StreamStatus",
    "Trial",
    "Usage",
]
# What the layers call on each other's objects. The manual leaves these out.
INTERNAL = {
    "ConformalClassifier": {"current_parts", "from_parts", "notes", "parts"},
    "ConformalRegressor": {"current_parts", "from_parts", "notes", "parts"},
    "Score": {
        "anchored",
        "best",
        "nested_sets",
        "residual_map",
        "restore",
        "scores",
        "sets",
        "shown",
        "sizes",
        "to_state",
    },
    "Report": {"untuned_is_estimate"},
    "Usage": {"add_rows"},
    "Outputs": {"labels", "to_state", "from_state"},
}


def function_lines(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        place = "keyword" if parameter.kind >= parameter.KEYWORD_ONLY else position
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if not parameter.name.startswith("_"):
            yield f"{name}({place}: {parameter.name}{default})"


def member_lines(name, kind):
    members = {
        key: value
        for base in kind.__mro__[::-1]
        if base.__module__.startswith("bqcp")
        for key, value in vars(base).items()
    }
    members |= (
        dict.fromkeys(field.name for field in dataclasses.fields(kind))
        if dataclasses.is_dataclass(kind)
        else {}
    )
    for key, value in members.items():
        if not key.startswith("_") and not key.endswith("_request") and key not in INTERNAL.get(name, ()):
            yield from (
                function_lines(f"{name}.{key}", value) if inspect.isfunction(value) else [f"{name}.{key}"]
            )


def command_lines(name, command):
    yield name
    context = click.Context(command)
    for parameter in command.params:
        default = parameter.to_info_dict()["default"]
        yield f"{name} {'/'.join(parameter.opts)}{' required' if parameter.required else f' = {default!r}'}"
        yield from (
            f"{name} {parameter.opts[0]} {choice}" for choice in getattr(parameter.type, "choices", ())
        )
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from command_lines(f"{name} {child}", command.get_command(context, child))


def find_class(name):
    root = Path(bqcp.__file__).parents[1]
    definition = re.compile(rf"^class {name}\b", re.MULTILINE)
    [path] = [path for path in root.glob("bqcp/**/*.py") if definition.search(path.read_text("utf-8"))]
    return getattr(import_module(".".join(path.relative_to(root).with_suffix("").parts)), name)


def interface():
    for name in bqcp.__all__:
        value = getattr(bqcp, name)
        yield from function_lines(name, value)
        yield from member_lines(name, value) if inspect.isclass(value) else ()
    for name in RETURNED:
        yield from member_lines(name, find_class(name))
    yield from command_lines("bqcp", main)


def test_no_promise_is_broken():
    assert set(PINNED.read_text("utf-8").splitlines()) - set(interface()) == set()


def test_nothing_is_public_by_accident():
    assert set(interface()) - set(PINNED.read_text("utf-8").splitlines()) == set()


def test_fitted_objects_have_their_documented_attributes():
    predictor = bqcp.ConformalClassifier("precomputed").conformalize([[0.8, 0.2]] * 9, [0] * 9)
    sets = predictor.predict_set([[0.9, 0.1]])
    assert (predictor.model_, predictor.score_.name) == ("precomputed", "lac")
    assert predictor.classes_.tolist() == sets.classes.tolist() == [0, 1]
    assert sets.mask.tolist() == [[True, False]]


def test_the_manual_lists_every_public_name():
    page = (Path(__file__).parents[2] / "docs" / "interface.md").read_text("utf-8")
    assert [name for name in bqcp.__all__ if f"`{name}`" not in page] == []
