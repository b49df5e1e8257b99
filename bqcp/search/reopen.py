"""A study rebuilt from its file alone, as a loaded predictor needs it. Nothing in the file is run."""

import ast
import json
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from bqcp.quadrature.measures import Indices, MeasureLike
from bqcp.search.space import Choice, Dimension, Fidelity, Integer, Real, Space, StoredOption
from bqcp.search.study import Study, state_of
from bqcp.search.trials import TrialResult

# Quoted text is matched first, so that nothing inside it is taken for an object's description.
_TEXT_OR_OBJECT = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(<\w+ [0-9a-f]{16}>)""")
_SEQUENCES = {"tuple": tuple, "list": list}
_DAMAGE = (sqlite3.DatabaseError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError)


def read_study(contents: bytes, measure: MeasureLike | None = None) -> Study:
    """A copy in memory of the study whose file holds these bytes.

    A file names an option that is neither a number, text, None, nor a tuple or list of those, but does not
    hold it. Such an option comes back as a `StoredOption`. Of the measures, only equally weighted `Indices`
    can be rebuilt, and any other must be given.

    Raises:
        ValueError: If the file is damaged, or the measure is missing or is not the study's.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "study.sqlite"
        path.write_bytes(contents)
        try:
            with closing(sqlite3.connect(path)) as connection:
                (text,) = connection.execute("SELECT identity FROM formats WHERE kind = 'study'").fetchone()
            arguments = _arguments(json.loads(text), measure)
        except _DAMAGE as error:
            raise ValueError(f"the study's file is damaged ({error})") from error
        study = Study(**arguments)
        source, target = state_of(Study(**arguments, storage=path)).store, state_of(study).store
        fit = source.last_fit()
        for record in source.records():
            target.add(record.number, record.codes, record.node, record.owner, fit)
            if record.state != "pending":
                artifact = source.artifact(record.number)
                target.finish(record.number, TrialResult(record.size, record.risk, record.error, artifact))
    return study


def _arguments(identity: dict[str, Any], measure: MeasureLike | None) -> dict[str, Any]:
    if measure is None and identity["measure"]["kind"] != "Indices":
        raise ValueError(f"a study's file does not hold its {identity['measure']['kind']} measure")
    knobs = _parse_space(identity["space"])
    return {
        "space": knobs,
        "measure": Indices(identity["measure"]["n"]) if measure is None else measure,
        "start": [Space(knobs).decode(tuple(map(float, codes))) for codes in identity["start"]],
        **{name: identity[name] for name in ("max_risk", "constraint", "seed")},
    }


def _parse_space(identity: dict[str, str]) -> dict[str, Dimension]:
    """The inverse of `Space.identity`."""
    calls = {}
    for name, text in identity.items():
        source = _TEXT_OR_OBJECT.sub(lambda found: found[1] or f"StoredOption({found[2]!r})", text)
        call: Any = ast.parse(source, mode="eval").body
        keywords = {keyword.arg: _parse_value(keyword.value) for keyword in call.keywords}
        kind: Any = {kind.__name__: kind for kind in (Real, Integer, Choice, Fidelity)}[call.func.id]
        calls[name] = kind, list(map(_parse_value, call.args)), keywords

    def values(parent: str, codes: list[float]) -> list[object]:
        kind, arguments, _ = calls[parent]
        return [arguments[0][int(code)] if kind is Choice else int(code) for code in codes]

    knobs = {}
    for name, (kind, arguments, keywords) in calls.items():
        when = {parent: values(parent, codes) for parent, codes in keywords.pop("when", {}).items()}
        knobs[name] = kind(*arguments, **keywords, when=when)
    return knobs


def _parse_value(node: Any) -> Any:
    if isinstance(node, ast.Call):
        name, parts = ast.unparse(node.func), list(map(_parse_value, node.args))
        return StoredOption(*parts) if name == "StoredOption" else _SEQUENCES[name](parts)
    if isinstance(node, ast.List):
        return list(map(_parse_value, node.elts))
    return float(text) if (text := ast.unparse(node)) in ("inf", "-inf", "nan") else ast.literal_eval(node)
