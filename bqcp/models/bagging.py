"""The members of a bagged scikit-learn ensemble: what each predicts, and which rows each never saw."""

from collections.abc import Iterator

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from bqcp.models.protocols import UserModel
from bqcp.tables.containers import TableLike, count_rows

_OTHER_ROWS = "these are not the rows that the model was fitted on, in the same order"


def is_bagged(model: UserModel) -> bool:
    # Importing the ensembles is slow, and few calls need them.
    from sklearn import ensemble

    kinds = [
        f"{kind}{task}"
        for kind in ("Bagging", "ExtraTrees", "RandomForest")
        for task in ("Regressor", "Classifier")
    ]
    return isinstance(model, tuple(getattr(ensemble, kind) for kind in kinds))


def members_with_rows(model: UserModel, X: TableLike) -> Iterator[tuple[UserModel, TableLike]]:
    """Each member, with the rows as it takes them."""
    check_is_fitted(model)
    columns = getattr(model, "estimators_features_", None)
    dtype = np.float32 if columns is None else None
    X = validate_data(model, X, reset=False, dtype=dtype, accept_sparse="csr", ensure_all_finite=False)
    for index, member in enumerate(model.estimators_):
        yield member, X if columns is None else X[:, columns[index]]


def member_predictions(model: UserModel, X: TableLike) -> np.ndarray:
    """(n, B, 1) predictions of B members, or their (n, B, K) probabilities of the ensemble's classes."""
    is_classifier = hasattr(model, "classes_")
    table = np.zeros((count_rows(X), len(model.estimators_), len(model.classes_) if is_classifier else 1))
    for index, (member, rows) in enumerate(members_with_rows(model, X)):
        # A member knows the classes by their positions, and may have seen only some of them.
        if not is_classifier:
            table[:, index, 0] = member.predict(rows)
        elif hasattr(member, "predict_proba"):
            table[:, index, member.classes_.astype(int)] = member.predict_proba(rows)
        else:
            table[np.arange(len(table)), index, member.predict(rows).astype(int)] = 1
    return table


def out_of_bag(model: UserModel, X: TableLike) -> np.ndarray:
    """(n, B) whether each member was fitted without each row of X, which must be the fitting rows."""
    samples, count = model.estimators_samples_, count_rows(X)
    draws_all = model.max_samples is None or (isinstance(model.max_samples, float) and model.max_samples == 1)
    if max(map(np.max, samples)) >= count or (draws_all and len(samples[0]) != count):
        raise ValueError(_OTHER_ROWS)
    member, rows = next(members_with_rows(model, X))
    if hasattr(member, "tree_") and not _fills_leaves(member, rows, samples[0]):
        raise ValueError(_OTHER_ROWS)
    unseen = np.ones((count, len(samples)), dtype=bool)
    for index, sample in enumerate(samples):
        unseen[sample, index] = False
    return unseen


def _fills_leaves(tree: UserModel, rows: TableLike, sample: np.ndarray) -> bool:
    """Whether the sampled rows put as many into each leaf as the fit did, with or without their repeats."""
    leaves, sizes = tree.apply(rows), tree.tree_.n_node_samples
    is_leaf = tree.tree_.children_left < 0
    counts = (np.bincount(leaves[drawn], minlength=len(sizes)) for drawn in (np.unique(sample), sample))
    # Rows of no weight reach a leaf without having been counted in it.
    return any((found[is_leaf] >= sizes[is_leaf]).all() for found in counts)
