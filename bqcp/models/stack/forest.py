"""Extremely randomised trees, grown by scikit-learn and kept as three flat arrays."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn import config_context
from sklearn.tree import ExtraTreeClassifier, ExtraTreeRegressor

from bqcp.models.base import in_blocks
from bqcp.models.stack.training import MemberFit, TrainingSet

_FOLDS = 6  # Each tree leaves out one fold, so a sixth of the trees give a row's held-out output.
_MAX_LEAVES = 6_000  # roughly, for each tree
_MAX_TRIED_COLUMNS = 64  # at each split
_PREDICTED_ROWS = 512  # at a time


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all the trees. They are in depth-first order, so a left child follows its parent."""

    roots: np.ndarray  # (trees,)
    feature: np.ndarray  # (nodes,) -1 at a leaf
    number: np.ndarray  # (nodes,) a split's threshold, or a regression leaf's value
    right: np.ndarray  # (nodes,) the right child, or a classification leaf's row of shares
    shares: list[np.ndarray] | None  # (leaves, K) class shares, as the data, indices and indptr of CSR
    classes: int
    importance: np.ndarray | None = None  # (d,) the impurity that each column's splits removed

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 2) the trees' mean and spread, or (n, K) probabilities."""
        return in_blocks(self._average, X, _PREDICTED_ROWS)

    def _average(self, X: np.ndarray) -> np.ndarray:
        leaves, trees = self._leaves(X), len(self.roots)
        if self.shares is None:
            values = self.number[leaves].astype(float)
            return np.column_stack([values.mean(axis=1), values.std(axis=1)])
        table = sparse.csr_array(tuple(self.shares), shape=(len(self.shares[2]) - 1, self.classes))
        votes = (np.full(leaves.size, 1 / trees), self.right[leaves].ravel(), np.arange(len(X) + 1) * trees)
        return (sparse.csr_array(votes, shape=(len(X), table.shape[0])) @ table).toarray()

    def _leaves(self, X: np.ndarray) -> np.ndarray:
        """(n, trees) the leaf that each row reaches, by moving all rows down all trees at once."""
        cells, trees = X.astype(np.float32).ravel(), len(self.roots)
        nodes = np.tile(self.roots, len(X))
        moving, start = np.arange(len(nodes)), np.repeat(np.arange(len(X)) * X.shape[1], trees)
        while len(moving := moving[self.feature[nodes[moving]] >= 0]):
            at = nodes[moving]
            left = cells[start[moving] + self.feature[at]] <= self.number[at]
            nodes[moving] = np.where(left, at + 1, self.right[at])
        return nodes.reshape(len(X), trees)


def fit_forest(data: TrainingSet, *, trees: int, leaf: int = 1, features: float = 1.0) -> MemberFit[Forest]:
    """A forest whose leaves hold at least `leaf` rows.

    A split tries the share `features` of the columns. Trees are flattened as they are grown, because
    scikit-learn keeps a dense row of classes at every node.
    """
    X, state = data.X.astype(np.float32), np.random.RandomState(data.seed % 2**32)
    grower = ExtraTreeClassifier if data.classes else ExtraTreeRegressor
    tried = int(np.clip(round(features * X.shape[1]), 1, _MAX_TRIED_COLUMNS))
    settings = {"min_samples_leaf": leaf, "min_samples_split": max(2, 2 * len(data) // _MAX_LEAVES)}
    repeats = max(trees // min(_FOLDS, len(data)), 1)
    sums, importance, grown = np.zeros((len(data), data.classes or 2)), np.zeros(X.shape[1]), []
    for repeat in range(repeats):
        for fitting, held in data.folds(_FOLDS, repeat):
            tree = grower(max_features=tried, random_state=state, **settings)
            with config_context(skip_parameter_validation=True):
                tree.fit(X[fitting], data.y[fitting], check_input=False)
            values = tree.tree_.value[tree.apply(X[held], check_input=False), 0]
            if data.classes:
                sums[held[:, None], tree.classes_] += values
            else:
                sums[held] += np.hstack([values, values**2])
            importance += tree.tree_.compute_feature_importances(normalize=False)
            grown.append(flatten_tree(tree, data.classes))
    sums /= repeats
    if not data.classes:
        sums[:, 1] = np.sqrt(np.maximum(sums[:, 1] - sums[:, 0] ** 2, 0))
    return MemberFit(join_trees(grown, data.classes, np.maximum(importance, 0)), sums)


class FlatTree(NamedTuple):
    """One tree's part of the arrays of a `Forest`."""

    feature: np.ndarray
    number: np.ndarray
    right: np.ndarray
    shares: sparse.csr_array | None


def flatten_tree(grown: ExtraTreeClassifier | ExtraTreeRegressor, classes: int) -> FlatTree:
    """A fitted tree as arrays. Thresholds are rounded down to float32, so no float32 input changes side."""
    tree = grown.tree_
    leaf = tree.children_left < 0
    number = tree.threshold.astype(np.float32)
    number = np.where(number > tree.threshold, np.nextafter(number, np.float32(-np.inf)), number)
    number[leaf] = tree.value[leaf, 0, 0]
    shares = None
    if classes:
        seen = sparse.csr_array(tree.value[leaf, 0].astype(np.float32))
        columns = grown.classes_[seen.indices].astype(np.int32)
        shares = sparse.csr_array((seen.data, columns, seen.indptr), shape=(leaf.sum(), classes))
    feature = np.where(leaf, -1, tree.feature).astype(np.min_scalar_type(-tree.n_features))
    return FlatTree(feature, number, tree.children_right.copy(), shares)


def join_trees(grown: list[FlatTree], classes: int, importance: np.ndarray | None = None) -> Forest:
    """The forest of these trees."""
    features, numbers, rights, tables = zip(*grown, strict=True)
    sizes = [len(part) for part in features]
    roots, feature = np.cumsum([0, *sizes[:-1]]), np.concatenate(features)
    right = np.where(feature < 0, np.cumsum(feature < 0) - 1, np.concatenate(rights) + roots.repeat(sizes))
    shares = None
    if classes:
        table = sparse.vstack(tables, format="csr")
        shares = [table.data, table.indices, table.indptr]
    return Forest(
        roots, feature, np.concatenate(numbers), right.astype(np.int32), shares, classes, importance
    )
