"""Pyro models with several arguments or a table, with counts, and with emulated draws."""

from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import bqcp
from bqcp import ConformalRegressor, PyroPosterior

RNG = np.random.default_rng(0)
DRAWS = {"slope": RNG.normal(2, 0.2, 64), "effects": RNG.normal([0, 5, 10], 0.3, (64, 3))}
TABLE = pd.DataFrame({"group": np.arange(90) % 3, "x": RNG.normal(size=90)})
TOWNS = ["Ayr", "Bath", "Cork"]
NAMED = TABLE.assign(group=np.array(TOWNS)[TABLE["group"]])
MEANS = TABLE[["x"]].to_numpy() * DRAWS["slope"] + DRAWS["effects"].T[TABLE["group"]]


def by_name(x, group, y=None, groups=3, likelihood=lambda mean: dist.Normal(mean, 0.5)):
    slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
    with pyro.plate("groups", groups):
        effects = pyro.sample("effects", dist.Normal(0.0, 10.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("obs", likelihood(slope * x + effects[group]), obs=y)


def with_matrix(X, group, groups, price):
    by_name(X[:, 0], group, price, groups)


def with_dict(data, y=None):
    by_name(data["x"], data["group"], y)


def with_lookup(frame, y=None):
    numbers = {town: number for number, town in enumerate(TOWNS)}
    by_name(torch.tensor(frame.x.to_numpy()), torch.tensor([numbers[town] for town in frame.group]), y)


def with_codes(frame, y=None):
    codes = pd.Index(TOWNS).get_indexer(frame["group"])
    by_name(torch.tensor(frame["x"].to_numpy()), torch.tensor(codes), y)


def as_dict(table):
    return {name: column.to_numpy() for name, column in table.items()}


@pytest.mark.parametrize(
    ("model", "table", "convert"),
    [
        (by_name, TABLE.assign(note="ignored"), pd.DataFrame),
        (by_name, TABLE, as_dict),
        (partial(with_matrix, groups=3), TABLE, pd.DataFrame),
        (with_dict, TABLE, as_dict),
        (with_dict, TABLE, pd.DataFrame),
        (with_lookup, NAMED, as_dict),
        (with_lookup, NAMED, pd.DataFrame),
        (with_codes, NAMED, pd.DataFrame),
    ],
)
def test_every_way_to_take_the_columns_gives_each_row_its_groups_effect(model, table, convert):
    posterior = PyroPosterior(model, DRAWS)
    np.testing.assert_allclose(posterior.predict_outputs(convert(table)).density.means, MEANS)
    reordered = convert(table.iloc[[41], ::-1])
    np.testing.assert_allclose(posterior.predict_outputs(reordered).density.means, MEANS[[41]])


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("model", "table", "unseen"),
    [(by_name, TABLE, 3), (by_name, TABLE, -1), (with_lookup, NAMED, "Derry"), (with_codes, NAMED, "Derry")],
)
def test_an_unseen_group_is_named(model, table, unseen, is_first):
    posterior, table = PyroPosterior(model, DRAWS), table[:20] if is_first else table
    if not is_first:
        posterior.predict_outputs(table)
    with pytest.raises(ValueError, match="row 13 of X.*group that the fit never saw"):
        posterior.predict_outputs(table.assign(group=table["group"].mask(table.index == 13, unseen)))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (TABLE.to_numpy(), "column named 'group'"),
        (TABLE[["x"]], "column named 'group'"),
        (NAMED, "number any"),
    ],
)
def test_a_table_that_does_not_suit_the_arguments_is_refused(X, message):
    with pytest.raises(ValueError, match=message):
        PyroPosterior(by_name, DRAWS).predict_outputs(X)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda mean: dist.Poisson((mean / 3).exp()),
        lambda mean: dist.NegativeBinomial(3.0, logits=mean / 4),
        lambda mean: dist.GammaPoisson(2.0, (-mean / 4).exp()),
        lambda mean: dist.Binomial(30, logits=mean / 4 - 1),
        lambda mean: dist.ZeroInflatedPoisson((mean / 3).exp(), gate=torch.tensor(0.3)),
    ],
)
def test_a_likelihood_of_counts_gives_the_whole_numbers_of_highest_probability(likelihood):
    draws = {name: values[:8] for name, values in DRAWS.items()}
    posterior = PyroPosterior(partial(by_name, likelihood=likelihood), draws)
    y = posterior.predict_outputs(TABLE).density.sample(1, np.random.default_rng(0))[:, 0]
    predictor = ConformalRegressor(posterior).conformalize(TABLE, y)
    each = likelihood(torch.tensor(MEANS[:9, :8]))
    counts = torch.arange(31 if isinstance(each, dist.Binomial) else 400).double()[:, None, None]
    mass = each.log_prob(counts).exp().mean(2).numpy()
    expected = (mass >= np.exp(-predictor.threshold_) * (1 - 1e-6)).sum(axis=0)
    assert predictor.predict_set(TABLE[:9]).size.tolist() == expected.tolist()


@pytest.mark.parametrize(
    "likelihood", [lambda m: dist.StudentT(4.0, m, (m / 9).exp()), lambda m: dist.Bernoulli(logits=m - 5)]
)
def test_a_few_nodes_give_nearly_the_predictive_of_all_draws(likelihood):
    model = partial(by_name, likelihood=likelihood)
    exact, emulated = (PyroPosterior(model, DRAWS, nodes=n).predict_outputs(TABLE) for n in ("all", 8))
    assert set(emulated.solves.counts) == {8}
    for field in ("prediction", "scale") if exact.probabilities is None else ("probabilities",):
        np.testing.assert_allclose(getattr(emulated, field), getattr(exact, field), atol=0.01)


def test_tune_runs_an_emulated_model_only_at_its_nodes():
    solves = []

    def model(x, group, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
        solves.append((slope.item(), len(x)))  # Reading the value makes the model run once for each draw.
        pyro.sample("obs", dist.Normal(slope * x + 5 * group, 0.5).to_event(1), obs=y)

    posterior, y = PyroPosterior(model, {"slope": DRAWS["slope"]}, nodes=4), MEANS[:, 0] + RNG.normal(size=90)
    report = bqcp.tune(posterior, TABLE, y, risk="posterior", budget=3).report
    assert report.cost["solves"] == 4 * (2 + 90 + 16)  # for its task, its sets and its probe
    assert sum(rows for _, rows in solves if rows == 90) == 4 * 90
    assert len({slope for slope, _ in solves}) <= 5


def test_arviz_data_gives_the_outputs_of_its_draws():
    xarray = pytest.importorskip("xarray")

    def line(X, y=None):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        pyro.sample("obs", dist.Normal(slope * X[:, 0], 1.0).to_event(1), obs=y)

    data = xarray.Dataset({"slope": (("chain", "draw"), [[1.0, 2.0, 3.0], [4.0, 5.0, 9.0]])})
    assert PyroPosterior(line, data).predict_outputs([[2.0]]).prediction == pytest.approx([8.0])
