"""The guarantee in words: a short exact form, and one sentence for a reader who is no statistician."""

import numpy as np

from bqcp.tables.rows import Rows
from bqcp.tuning.settings import Settings


def describe_guarantee(settings: Settings, rows: Rows) -> str:
    """The report's `guarantee`."""
    guarantee = settings.guarantee
    where = f" in each {settings.by}" if settings.by and not settings.pooled else ""
    if rows.schedule is not None:
        return f"long-run miss rate {guarantee.target:g}{where}, for any sequence of labels"
    text = f"coverage at least {guarantee.confidence:g}{where}"
    if guarantee.loss is not None:
        text = f"expected loss at most {guarantee.target:g}{where}"
    if rows.clusters is not None:
        text += " for a row of a new cluster"
    if rows.weights is not None:
        text += " under the given shift"
    if (assurance := _assurance(settings)) is None:
        return f"{text}, on average over calibration samples"
    return f"{text}, with {_kind_of_probability(settings)} {assurance:g}"


def describe_promise(settings: Settings, rows: Rows) -> str:
    """The report's `promise`."""
    guarantee, share = settings.guarantee, _percent(settings.guarantee.confidence)
    new_rows = "new rows" if rows.clusters is None else "rows from new clusters"
    if settings.by and not settings.pooled:
        new_rows += f" in each {settings.by}"
    holds = settings.task.holds.format(count=np.size(rows.targets[0]))
    if rows.schedule is not None:
        return (
            f"In the long run, {share} of {new_rows} get {holds}, however the data drift, as long as you "
            "keep feeding back the true values."
        )
    claim = f"at least {share} of {new_rows} get {holds}"
    if guarantee.loss is not None:
        loss = "loss" if callable(guarantee.loss) else "share of true labels that a set leaves out"
        claim = f"the mean {loss} is at most {guarantee.target:g} for {new_rows}"
    assurance = _assurance(settings)
    start = (
        "On average" if assurance is None else f"With {_percent(assurance)} {_kind_of_probability(settings)}"
    )
    if rows.weights is not None:
        return f"{start}, {claim}, as long as they differ from your rows only as your weights say."
    return f"{start}, {claim}, as long as they are drawn at random from the same source as your rows."


def _assurance(settings: Settings) -> float | None:
    guarantee = settings.guarantee
    if guarantee.loss is None:
        return guarantee.assurance
    return None if guarantee.risk_method == "crc" else guarantee.risk_rule[2]


def _kind_of_probability(settings: Settings) -> str:
    is_credible = settings.guarantee.loss is not None and settings.guarantee.risk_method == "bq"
    return "posterior probability" if is_credible else "probability"


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"
