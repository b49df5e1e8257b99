"""How often 95% intervals hold the truth, and how wide they are, on five kinds of integrand."""

from experiments.common import options, publish
from experiments.quadrature_peers import compare, summarise
from experiments.quadrature_problems import FAMILIES, draw


def by_family(repeats: int, dimension: int) -> list[dict]:
    rows = []
    for family, makers in FAMILIES.items():
        problems = [draw(makers[seed % len(makers)], dimension, seed) for seed in range(repeats)]
        runs = [compare(problem, seed) for seed, problem in enumerate(problems)]
        units = [problem.f(problem.random(4_096, 0)).std() for problem in problems]
        rows.append({"d": dimension, "family": family} | summarise(runs, units))
    return rows


def main(argv=None):
    args = options(__doc__, repeats=60).parse_args(argv)
    for dimension in (2, 8):
        publish(f"quadrature_families_{dimension}", by_family(args.repeats, dimension), args.write)


if __name__ == "__main__":
    main()
