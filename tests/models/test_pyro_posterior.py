import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide
from pyro.nn import PyroModule, PyroParam, PyroSample
from scipy import stats
from scipy.special import expit, logsumexp, softmax

from bqcp import PyroPosterior
from bqcp.conformal.outputs import NormalMixture
from bqcp.quadrature.measures import as_measure

RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 2))
Y = RNG.normal(size=(12, 3))
W, SIGMA = RNG.normal(size=(20, 2)), RNG.uniform(0.5, 1.5, 20)
DRAWS = {"w": torch.tensor(W), "sigma": torch.tensor(SIGMA)}
BY_DRAW = stats.norm.logpdf(Y, (W @ X.T)[:, :, None], SIGMA[:, None, None])
PREDICTIVE = logsumexp(BY_DRAW, axis=0) - np.log(20)


@pytest.fixture(autouse=True)
def private_store():
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def latents(X):
    w = pyro.sample("w", dist.Normal(X.new_zeros(X.shape[1]), 1).to_event(1))
    return w, pyro.sample("sigma", dist.LogNormal(X.new_zeros(()), 1))


def plated(X, y=None):
    w, sigma = latents(X)
    with pyro.plate("rows", len(X)):
        pyro.sample("obs", dist.Normal(pyro.deterministic("mean", X @ w), sigma), obs=y)


def one_event(X, y):
    w, sigma = latents(X)
    pyro.sample("obs", dist.Normal(X @ w, sigma).to_event(1), obs=y)


def column(X, y=None):
    w, sigma = latents(X)
    with pyro.plate("rows", len(X)):
        pyro.sample("obs", dist.Normal(X @ w[:, None], sigma).to_event(1), obs=y)


def unmappable(X, y=None):
    w, sigma = latents(X)
    pyro.sample("obs", dist.Normal(X @ w, sigma.item()), obs=y)


def subsampled(size, batch):
    def model(X, y=None):
        w, sigma = latents(X)
        with pyro.plate("rows", size(X), subsample_size=batch(X)) as rows:
            pyro.sample("obs", dist.Normal(X[rows] @ w, sigma), obs=None if y is None else y[rows])

    return model


def log_density(posterior):
    return posterior.predict_outputs(X).density.log_prob(Y)


def train(model, guide, steps=3):
    svi = SVI(model, guide, pyro.optim.SGD({"lr": 0.005}), Trace_ELBO())
    for _ in range(steps):
        svi.step(torch.tensor(X).float(), torch.tensor(Y[:, 0]).float())


@pytest.mark.parametrize(
    "model",
    [
        plated,
        one_event,
        column,
        unmappable,
        subsampled(len, lambda X: 5),
        subsampled(len, lambda X: 50),
        subsampled(len, lambda X: min(5, len(X))),
        subsampled(lambda X: 1000, lambda X: 5),
        subsampled(lambda X: 1000, len),
    ],
)
def test_every_way_of_writing_a_model_gives_the_same_likelihoods(model):
    posterior = PyroPosterior(model, DRAWS)
    outputs = posterior.predict_outputs(X)
    assert isinstance(outputs.density, NormalMixture)
    np.testing.assert_allclose(outputs.density.log_prob(Y), PREDICTIVE)
    np.testing.assert_allclose(outputs.prediction, X @ W.mean(axis=0))
    np.testing.assert_allclose(posterior.predict_outputs(X[4:5]).density.log_prob(Y[4:5]), PREDICTIVE[4:5])
    np.testing.assert_allclose(posterior.likelihoods(X)[2:9].log_prob(Y[2:9]), BY_DRAW[:, 2:9])


def test_a_model_that_breaks_under_an_outer_plate_is_right_with_as_many_draws_as_rows():
    def model(X, y=None):
        w, sigma = latents(X)
        pyro.sample("obs", dist.Normal(X[:, 0] * w[0] + w.sum(), sigma), obs=y)

    posterior = PyroPosterior(model, {name: values[:12] for name, values in DRAWS.items()})
    means = np.outer(X[:, 0], W[:12, 0]) + W[:12].sum(axis=1)
    np.testing.assert_allclose(posterior.predict_outputs(X).density.means, means)


@pytest.mark.parametrize("many", [False, True])
def test_a_discrete_site_gives_the_mean_of_the_draws_probabilities(many):
    def model(X, y=None):
        logit = X @ latents(X)[0]
        classes = dist.Categorical(logits=logit[:, None] * torch.arange(3))
        with pyro.plate("rows", len(X)):
            pyro.sample("label", classes if many else dist.Bernoulli(logits=logit), obs=y)

    posterior = PyroPosterior(model, DRAWS, site="label")
    expected = softmax((W @ X.T)[:, :, None] * np.arange(2 + many), axis=2)
    np.testing.assert_allclose(posterior.predict_outputs(X).probabilities, expected.mean(axis=0))
    labels = np.tile([1, 0], (12, 1))
    np.testing.assert_allclose(posterior.likelihoods(X).log_prob(labels), np.log(expected[:, :, [1, 0]]))


def test_thinning_spans_the_chain_and_full_bayes_keeps_every_draw():
    posterior = PyroPosterior(plated, DRAWS, max_draws=4)
    np.testing.assert_allclose(posterior.predict_outputs(X).density.means, X @ W[[2, 7, 12, 17]].T)
    assert posterior.likelihoods(X).log_prob(Y).shape == (20, 12, 3)
    assert posterior.likelihoods(X).exact


def test_the_mean_over_theta_is_the_predictive():
    posterior = PyroPosterior(plated, DRAWS)
    posterior.predict_outputs(X)
    measure = posterior.theta_measure()
    logs = [
        posterior.outputs_at(as_measure(measure).theta(node), X).density.log_prob(Y)
        for node in as_measure(measure).nodes(20, 0)
    ]
    np.testing.assert_allclose(logsumexp(logs, axis=0) - np.log(20), PREDICTIVE)


def test_x_arrives_as_one_tensor_in_the_draws_dtype_and_each_row_once():
    seen = []

    def model(X, y=None):
        seen.append(X)
        plated(X, y)

    posterior = PyroPosterior(model, {name: values.float() for name, values in DRAWS.items()})
    posterior.predict_outputs(X)
    seen.clear()
    np.testing.assert_allclose(
        posterior.predict_outputs(pd.DataFrame(X, index=range(12, 0, -1))).prediction,
        X @ W.mean(0),
        atol=1e-5,
    )
    assert [(len(rows), rows.dtype) for rows in seen] == [(12, torch.float32)]


def test_mcmc_draws_recover_a_conjugate_predictive():
    def model(X, y=None):
        mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(X)):
            pyro.sample("obs", dist.Normal(mean, 1.0), obs=y)

    mcmc = MCMC(NUTS(model), 150, 30, disable_progbar=True)
    mcmc.run(torch.zeros(3, 1), torch.tensor([3.0, 4.0, 5.0]))
    outputs = PyroPosterior(model, mcmc.get_samples()).predict_outputs(np.zeros((2, 1)))
    np.testing.assert_allclose(outputs.prediction, 3.0, atol=4 * 0.5 / np.sqrt(50))


def own_guide(X, y=None):
    pyro.sample("w", dist.Normal(pyro.param("loc", torch.ones(X.shape[1])), 0.1).to_event(1))
    pyro.sample("sigma", dist.Delta(pyro.param("noise", torch.tensor(1.0), dist.constraints.positive)))


@pytest.mark.parametrize(
    "make",
    [
        autoguide.AutoNormal,
        autoguide.AutoMultivariateNormal,
        autoguide.AutoDelta,
        autoguide.AutoNormalMessenger,
        lambda model: own_guide,
    ],
)
def test_a_guide_is_fixed_when_the_posterior_is_built(make):
    guide = make(plated)
    train(plated, guide)
    w = (
        pyro.param("loc")
        if guide is own_guide
        else guide.median(torch.tensor(X).float(), torch.zeros(12))["w"]
    )
    expected = X @ w.detach().numpy()
    posterior = PyroPosterior(plated, guide)
    train(plated, guide, 30)
    pyro.clear_param_store()
    state = torch.get_rng_state()
    outputs = posterior.predict_outputs(X)
    error = outputs.density.means.std(axis=1) / np.sqrt(256)
    assert (np.abs(outputs.prediction - expected) < 4 * error + 1e-5).all()
    assert not posterior.likelihoods(X).exact
    assert not list(pyro.get_param_store()) and torch.equal(state, torch.get_rng_state())
    measure = posterior.theta_measure()
    assert len(posterior.outputs_at(as_measure(measure).theta(as_measure(measure).nodes(1, 0)[0]), X)) == 12
    np.testing.assert_array_equal(log_density(pickle.loads(pickle.dumps(posterior))), log_density(posterior))


class Network(PyroModule):
    def __init__(self):
        super().__init__()
        self.hidden = torch.nn.Linear(2, 100)
        self.last = PyroModule[torch.nn.Linear](100, 1)
        self.last.weight = PyroSample(dist.Normal(0.0, 0.1).expand([1, 100]).to_event(2))
        self.noise = PyroParam(torch.tensor(2.0), dist.constraints.positive)

    def forward(self, X, y=None):
        mean = self.last(self.hidden(X).tanh()).squeeze(-1)
        with pyro.plate("rows", len(X)):
            pyro.sample("obs", dist.Normal(mean, self.noise), obs=y)


def with_module():
    layer = torch.nn.Linear(2, 1)

    def model(X, y=None):
        mean = pyro.module("layer", layer)(X).squeeze(-1) + pyro.param("shift", torch.tensor(0.0))
        pyro.sample(
            "obs", dist.Normal(mean, pyro.sample("sigma", dist.LogNormal(0.0, 1.0))).to_event(1), obs=y
        )

    return model


@pytest.mark.parametrize("make", [Network, with_module])
def test_a_models_parameters_are_copied_and_the_users_own_are_left_alone(make):
    model = make()
    guide = autoguide.AutoNormal(model)
    train(model, guide)
    before, posterior = log_density(PyroPosterior(model, guide)), PyroPosterior(model, guide)
    train(model, guide)
    after = log_density(PyroPosterior(model, guide))
    assert np.abs(after - before).max() > 1e-3
    np.testing.assert_array_equal(log_density(posterior), before)
    np.testing.assert_array_equal(log_density(PyroPosterior(model, guide)), after)


def test_a_module_pickles_after_predicting():
    model = Network()
    guide = autoguide.AutoNormal(model)
    train(model, guide)
    posterior = PyroPosterior(model, guide)
    expected = log_density(posterior)
    np.testing.assert_array_equal(log_density(pickle.loads(pickle.dumps(posterior))), expected)


def test_draws_are_copied():
    draws = {name: values.clone() for name, values in DRAWS.items()}
    posterior = PyroPosterior(plated, draws)
    draws["w"].zero_()
    np.testing.assert_allclose(log_density(posterior), PREDICTIVE)


def test_a_latent_of_each_row_comes_from_its_prior_and_not_from_the_fitted_rows():
    def model(X, y=None):
        w, sigma = latents(X)
        with pyro.plate("rows", len(X)):
            pyro.sample("obs", dist.Normal(pyro.sample("z", dist.Normal(X @ w, 2.0)), sigma), obs=y)

    draws = {"w": DRAWS["w"][:1], "sigma": torch.ones(1).double(), "z": torch.full((1, 12), 99.0)}
    posterior = PyroPosterior(model, draws)
    expected = stats.norm.pdf(Y, (X @ W[0])[:, None], np.sqrt(5))
    np.testing.assert_allclose(np.exp(log_density(posterior)), expected, atol=1e-3)
    with pytest.raises(ValueError, match="'z', which has a value for each row"):
        posterior.likelihoods(X)


def test_an_enumerated_latent_is_summed_out():
    def model(X, y=None):
        w, _ = latents(X)
        with pyro.plate("rows", len(X)):
            logits = torch.stack([0 * X[:, 0], X[:, 0]], dim=1)
            side = pyro.sample("side", dist.Categorical(logits=logits), infer={"enumerate": "parallel"})
            pyro.sample("obs", dist.Normal(w[side], 1.0), obs=y)

    posterior = PyroPosterior(model, {name: values[:1] for name, values in DRAWS.items()})
    share = expit(X[:, :1])
    expected = (1 - share) * stats.norm.pdf(Y, W[0, 0]) + share * stats.norm.pdf(Y, W[0, 1])
    np.testing.assert_allclose(np.exp(log_density(posterior)), expected, atol=1 / 256)


def observing(make, rows=len):
    def model(X, y=None):
        w, sigma = latents(X)
        with pyro.plate("rows", rows(X)):
            pyro.sample("obs", make(X @ w, sigma), obs=y)

    return model


def unplated_latent(X, y=None):
    z = pyro.sample("z", dist.Normal(X[:, 0], 1).to_event(1))
    pyro.sample("obs", dist.Normal(z, 1).to_event(1), obs=y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PyroPosterior(plated, {"w": W}), "no draws of 'sigma'"),
        (lambda: PyroPosterior(plated, DRAWS, site="y"), "no sample site 'y'.*'obs'"),
        (lambda: PyroPosterior(plated, {"w": W, "sigma": SIGMA[:3]}), "same number of draws"),
        (lambda: PyroPosterior(plated, {}), "same number of draws"),
        (lambda: PyroPosterior(plated, {"w": W * np.nan, "sigma": SIGMA}), "'w' are not all finite"),
        (lambda: PyroPosterior(plated, {"w": W[None], "sigma": SIGMA[None]}), "by chain"),
        (lambda: PyroPosterior(plated, autoguide.AutoNormal(plated)), "not been fitted"),
        (lambda: PyroPosterior(plated, own_guide), "'loc' was not in Pyro's store"),
        (
            lambda: PyroPosterior(observing(lambda m, s: dist.Normal(m[:, None], s)), DRAWS),
            "one number a row",
        ),
        (lambda: PyroPosterior(observing(dist.Normal, lambda X: 12), DRAWS), "number of rows from X"),
        (lambda: PyroPosterior(unplated_latent, {"z": np.zeros((5, 12))}), "observed site's plate"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused_with_the_cause(build, message):
    with pytest.raises(ValueError, match=message):
        build().predict_outputs(X)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[0, 1], [np.nan, 1]], "row 1"), ([["a", "b"]], "only numbers"), (np.zeros((2, 3)), r"\(3,\).*\(2,\)")],
)
def test_bad_rows_are_named(rows, message):
    posterior = PyroPosterior(plated, DRAWS)
    posterior.predict_outputs(X)
    with pytest.raises(ValueError, match=message):
        posterior.predict_outputs(rows)


def test_a_frame_whose_columns_have_moved_is_refused():
    posterior, frame = PyroPosterior(plated, DRAWS), pd.DataFrame(X, columns=["a", "b"])
    posterior.predict_outputs(frame)
    with pytest.raises(ValueError, match=r"by position.*\['a', 'b'\]"):
        posterior.predict_outputs(frame[["b", "a"]])


def test_threads_do_not_see_each_others_handlers():
    posteriors = [PyroPosterior(unmappable, {"w": W * k, "sigma": SIGMA}) for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda posterior: posterior.predict_outputs(X), posteriors))
    for k, output in enumerate(outputs):
        np.testing.assert_allclose(output.prediction, k * X @ W.mean(axis=0))


def test_many_rows_and_draws_hold_little_more_than_one_table_of_thinned_means():
    rng = np.random.default_rng(1)
    posterior = PyroPosterior(plated, {"w": rng.normal(size=(8000, 2)), "sigma": rng.uniform(1, 2, 8000)})
    rows = rng.normal(size=(20_000, 2))
    posterior.predict_outputs(rows[:1])
    tracemalloc.start()
    posterior.predict_outputs(rows)
    posterior.likelihoods(rows)[:10].log_prob(np.zeros((10, 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * 20_000 * 256 * 8
