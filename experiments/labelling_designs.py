"""Ways to choose the rows to label, by how close to the limit the risk of their certified threshold is."""

import numpy as np

from bqcp.labelling.certificate import Referee
from bqcp.labelling.draws import Terms
from bqcp.labelling.sampling import Sampler
from experiments.common import mean_and_error, options, publish
from experiments.labelling_cases import ERROR, NAMES, label, load_case, misses_allowed, terms_for

LABELS = 1000


class RawGuess(Sampler):
    """Takes the model's word for each loss."""

    def expected_losses(self, guesses, losses):
        return lambda values: np.clip(values, 1e-4, 1 - 1e-4)


class Strata(Sampler):
    """Four strata of the guess, each with the mean loss of its labels."""

    def expected_losses(self, guesses, losses):
        edges = np.quantile(guesses, [0.4, 0.7, 0.9])
        strata = edges.searchsorted(guesses)
        means = (np.bincount(strata, losses, 4) + 10 * losses.mean() + 0.01) / (
            np.bincount(strata, None, 4) + 11
        )
        return lambda values: means[edges.searchsorted(values)]


class Aggressive(Sampler):
    """Minimises the variance, whatever that does to the largest safe stake."""

    def ceiling(self, variance):
        return 10.0


def designs(pool: int) -> dict:
    """Each design's terms, and how it draws."""
    terms = terms_for(pool, LABELS)
    bounded = Terms(misses_allowed(pool, ERROR / 5) / pool, ERROR * 4 / 5, pool, LABELS, pool_only=True)
    return {
        "uniform": (terms, {"active": False}),
        "recalibrated guess (the default)": (terms, {}),
        "the model's own guess": (terms, {"sampler": RawGuess}),
        "four strata": (terms, {"sampler": Strata}),
        "recalibrated, heedless of the stakes": (terms, {"sampler": Aggressive}),
        "the pool's certificate, and a bound from pool to source": (bounded, {}),
        "`pool_only`, no guarantee for new rows": (terms_for(pool, LABELS, pool_only=True), {}),
    }


def main(argv=None):
    args = options(__doc__, repeats=200, data=True).parse_args(argv)
    rows = {}
    for name, wrong in [*((name, False) for name in NAMES), ("banking77", True)]:
        case = load_case(args.data, name, wrong)
        for design, (terms, how) in designs(len(case)).items():
            runs = (label(case, terms, LABELS, seed, **how)[0] for seed in range(args.repeats))
            risks = [100 * case.risk(Referee(terms).threshold(evidence)) for evidence in runs]
            rows.setdefault(design, {"design": design})[name + ", miscalibrated" * wrong] = mean_and_error(
                risks, 2
            )
    publish("labelling_designs", list(rows.values()), args.write)


if __name__ == "__main__":
    main()
