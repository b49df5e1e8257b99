"""The time of a predictor's check for a changed model, beside the model's own prediction of one row."""

import statistics
import sys
import time

import catboost
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import torch
import xgboost
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import bqcp

rng = np.random.default_rng(0)
X = rng.normal(size=(5_000, 10))
y = X[:, 0] + np.sin(X[:, 1]) + rng.normal(size=len(X))


class Lookup:
    """Joins each row to a table of a million rows."""

    def __init__(self, table):
        self.table = table

    def predict(self, rows):
        return rows[:, 0] + self.table["price"].to_numpy()[np.abs(1e5 * rows[:, 1]).astype(int)]


def cases():
    yield "ridge pipeline", make_pipeline(StandardScaler(), Ridge()).fit(X, y), X
    yield "random forest", RandomForestRegressor(random_state=0).fit(X, y), X
    yield "histogram boosting", HistGradientBoostingRegressor(random_state=0).fit(X, y), X
    yield "LightGBM", lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(X, y), X
    yield "XGBoost", xgboost.XGBRegressor(n_jobs=1).fit(X, y), X
    yield "CatBoost", catboost.CatBoostRegressor(200, verbose=0, allow_writing_files=False).fit(X, y), X
    layers = [torch.nn.Linear(10, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU()]
    yield "small network", torch.nn.Sequential(*layers, torch.nn.Linear(256, 1)), X
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(768, 12, batch_first=True), 6)
    tokens = torch.nn.Sequential(torch.nn.Embedding(30_000, 768), encoder, torch.nn.Flatten())
    yield "transformer", tokens.append(torch.nn.Linear(16 * 768, 1)), rng.integers(30_000, size=(40, 16))
    many = rng.normal(size=(500_000, 10))
    yield "neighbours of 500,000 rows", KNeighborsRegressor().fit(many, many[:, 0]), X
    texts = [" ".join(f"w{word}" for word in words) for words in rng.integers(200_000, size=(len(y), 40))]
    yield "vocabulary of 126,000 words", make_pipeline(TfidfVectorizer(), Ridge()).fit(texts, y), texts
    columns = {"price": rng.normal(size=10**6), "town": rng.choice(["Ayr", "Bath"], 10**6)}
    yield "pandas table of a million rows", Lookup(pd.DataFrame(columns)), X
    yield "polars table of a million rows", Lookup(pl.DataFrame(columns)), X
    yield "auto", bqcp.ConformalRegressor("auto").fit(X[:500], y[:500]).model_, X


def milliseconds(call, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(model, rows, repeats):
    predictor = bqcp.ConformalRegressor(model).conformalize(rows[:40], y[:40])
    parts, one = predictor.parts, rows[:1]
    calls = (parts.model_change, lambda: parts.outputs(one), lambda: parts.outputs(rows[:16]))
    times = [milliseconds(call, repeats) for call in (*calls, lambda: predictor.predict_set(one))]
    before = parts.model.calls.rows
    predictor.predict_set(one)
    return [f"{each:.2f}" for each in times] + [str(parts.model.calls.rows - before)]


def main(repeats):
    print("| model | check, ms | one row, ms | 16 rows, ms | request, ms | rows a request |")
    print("| --- " * 6 + "|")
    for name, model, rows in cases():
        print("|", " | ".join([name, *measure(model, rows, repeats)]), "|", flush=True)


if __name__ == "__main__":
    main(3 if "--quick" in sys.argv else 31)
