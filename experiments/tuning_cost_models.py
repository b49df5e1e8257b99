"""The two models of the cost benchmark. Each can be trained further, as a pruner such as Hyperband needs."""

import time

import lightgbm
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from bqcp import Integer, Real


class Stepwise(RegressorMixin, BaseEstimator):
    """A regressor that is trained in `steps` equal steps: trees or epochs."""

    seconds = 0.0  # The CPU time of all calls of `fit`.

    def fit(self, X, y):
        started = time.process_time()
        self.begin(X, y).advance(self.steps)
        Stepwise.seconds += time.process_time() - started
        return self

    def advance(self, steps):
        """Train until that many steps are done."""
        for _ in range(steps - self.done_):
            self.step()
        self.done_ = steps
        return self


class Boosting(Stepwise):
    """LightGBM, with its own defaults."""

    RUNGS = (3, 9, 27, 81)
    SPACE = {
        "learning_rate": Real(0.01, 0.5, log=True),
        "num_leaves": Integer(3, 40, log=True),
        "min_child_samples": Integer(1, 50, log=True),
        "colsample_bytree": Real(0.3, 1),
        "subsample": Real(0.3, 1),
        "reg_lambda": Real(1e-3, 30, log=True),
    }

    def __init__(
        self,
        steps=81,
        learning_rate=0.1,
        num_leaves=31,
        min_child_samples=20,
        colsample_bytree=1.0,
        subsample=1.0,
        reg_lambda=1e-3,
    ):
        self.steps, self.learning_rate, self.num_leaves = steps, learning_rate, num_leaves
        self.min_child_samples, self.colsample_bytree = min_child_samples, colsample_bytree
        self.subsample, self.reg_lambda = subsample, reg_lambda

    def begin(self, X, y):
        params = {name: getattr(self, name) for name in self.SPACE}
        params |= {"subsample_freq": 1, "num_threads": 1, "verbose": -1, "seed": 0, "force_col_wise": True}
        self.booster_, self.done_ = lightgbm.Booster(params, lightgbm.Dataset(X, y)), 0
        return self

    def step(self):
        self.booster_.update()

    def predict(self, X):
        return self.booster_.predict(X, num_threads=1)


class Network(Stepwise):
    """Two hidden layers of rectified units, trained by AdamW on the squared error in batches of 64 rows."""

    RUNGS = (1, 3, 9, 27)
    SPACE = {
        "learning_rate": Real(1e-4, 0.1, log=True),
        "width": Integer(4, 48, log=True),
        "weight_decay": Real(1e-4, 3, log=True),
        "momentum": Real(0.5, 0.98),
        "initial_scale": Real(0.1, 3, log=True),
    }

    def __init__(
        self, steps=27, learning_rate=1e-3, width=32, weight_decay=0.01, momentum=0.9, initial_scale=1.0
    ):
        self.steps, self.learning_rate, self.width = steps, learning_rate, width
        self.weight_decay, self.momentum, self.initial_scale = weight_decay, momentum, initial_scale

    def begin(self, X, y):
        self.rng_, self.done_, self.updates_ = np.random.default_rng(0), 0, 0
        self.x_mean_, self.x_std_, self.y_mean_, self.y_std_ = X.mean(0), X.std(0) + 1e-9, y.mean(), y.std()
        self.X_, self.y_ = self.standard(X), ((y - self.y_mean_) / self.y_std_).astype(np.float32)[:, None]
        # All weights are views of one vector, so that an update is a few operations. A last row is the bias.
        shapes = [(X.shape[1] + 1, self.width), (self.width + 1, self.width), (self.width + 1, 1)]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.flat_, self.gradient_, self.mean_, self.square_ = np.zeros((4, ends[-1]), np.float32)
        self.layers_, self.slopes_ = (
            [part.reshape(shape) for part, shape in zip(np.split(vector, ends[:-1]), shapes, strict=True)]
            for vector in (self.flat_, self.gradient_)
        )
        for layer in self.layers_:
            layer[:-1] = self.rng_.normal(0, self.initial_scale / np.sqrt(len(layer) - 1), layer[:-1].shape)
        return self

    def standard(self, X):
        return ((X - self.x_mean_) / self.x_std_).astype(np.float32)

    def activations(self, X):
        values = [X]
        for layer in self.layers_[:-1]:
            values.append(np.maximum(values[-1] @ layer[:-1] + layer[-1], 0))
        return values, values[-1] @ self.layers_[-1][:-1] + self.layers_[-1][-1]

    def step(self):
        for batch in np.array_split(self.rng_.permutation(len(self.y_)), -(-len(self.y_) // 64)):
            values, output = self.activations(self.X_[batch])
            error = (output - self.y_[batch]) / len(batch)
            for depth in (2, 1, 0):
                self.slopes_[depth][:-1], self.slopes_[depth][-1] = values[depth].T @ error, error.sum(0)
                if depth:
                    error = error @ self.layers_[depth][:-1].T * (values[depth] > 0)
            self.updates_ += 1
            self.mean_ += (1 - self.momentum) * (self.gradient_ - self.mean_)
            self.square_ += 0.001 * (self.gradient_**2 - self.square_)
            unbiasing = (1 - 0.999**self.updates_) ** 0.5 / (1 - self.momentum**self.updates_)
            self.flat_ *= 1 - self.learning_rate * self.weight_decay
            self.flat_ -= self.learning_rate * unbiasing * self.mean_ / (np.sqrt(self.square_) + 1e-8)

    def predict(self, X):
        return self.y_mean_ + self.y_std_ * self.activations(self.standard(X))[1][:, 0].astype(float)
