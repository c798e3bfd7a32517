"""The simulation of Kato, Tsuchida and Yadohisa (2019), beside their published means.

    python examples/regression_simulation.py [--repeats 30] [--solver hals]

Y = (X W + F) D + E has 10 inputs and 3 components. Each method is fitted to n rows and judged on
n more. The paper leaves these open, so they are our choices: MR is least squares without an
intercept; PLS is standardised, with 3 components; the joint objective has alpha = beta = gamma = 1;
and the correlation is taken over all test cells.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.stats import truncnorm
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression

from dfactor import NMFRegressor

INPUTS, RANK = 10, 3
# By (n, p): the correlation, then the mean squared error, of MR, PLS and NMF-MR.
PUBLISHED = {
    (30, 5): ((0.8672, 0.8694, 0.8835), (4259, 3522, 3368)),
    (30, 10): ((0.9101, 0.9057, 0.8844), (3244, 2958, 4215)),
    (30, 20): ((0.9223, 0.9084, 0.8540), (2928, 3502, 6538)),
    (50, 5): ((0.9284, 0.9269, 0.9213), (1983, 1900, 2066)),
    (50, 10): ((0.9299, 0.9293, 0.9067), (2289, 2379, 3366)),
    (50, 20): ((0.8672, 0.8694, 0.8835), (4259, 3522, 3368)),  # As published: the same as (30, 5).
    (100, 5): ((0.8714, 0.8704, 0.8689), (1683, 1731, 1715)),
    (100, 10): ((0.9395, 0.9391, 0.9357), (1993, 2011, 2173)),
    (100, 20): ((0.9330, 0.9354, 0.9355), (1754, 1774, 1775)),
}


def simulate(rows, targets, rng):
    def draw(mean, spread, low, high, *shape):
        bounds = (low - mean) / spread, (high - mean) / spread
        return truncnorm.rvs(*bounds, mean, spread, size=shape, random_state=rng)

    x = draw(0, 10, 0, 10, rows, INPUTS)
    scores = x @ draw(1, 1, 0, 10, INPUTS, RANK) + draw(2, 10, -50, 50, rows, RANK)
    return x, scores @ draw(2, 1, 0, 10, RANK, targets) + draw(0, 10, -50, 50, rows, targets)


def methods(solver):
    plain = {"init": "random", "tol": 0, "max_iter": 1000} if solver == "mu" else {}
    penalties = {"alpha": 1, "beta": 1, "gamma": 1}
    return {
        "MR": LinearRegression(fit_intercept=False),
        "PLS": PLSRegression(RANK),
        "joint": NMFRegressor(
            RANK, fit_intercept=False, objective="joint", solver=solver, **penalties, **plain
        ),
        "direct": NMFRegressor(RANK),
    }


def trials(repeats, solver):
    for n, p in PUBLISHED:
        for repeat in range(repeats):
            x, y = simulate(2 * n, p, np.random.default_rng([n, p, repeat]))
            for name, model in methods(solver).items():
                found = model.fit(x[:n], y[:n]).predict(x[n:])
                correlation = np.corrcoef(found.ravel(), y[n:].ravel())[0, 1]
                yield n, p, name, correlation, np.mean((found - y[n:]) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=30)
    text = "For the joint objective: HALS until it converges, or 1,000 multiplicative updates."
    parser.add_argument("--solver", choices=["hals", "mu"], default="mu", help=text)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "y has .* negative")  # F and E can take Y below zero.

    columns = ["n", "p", "method", "correlation", "mean squared error"]
    results = pd.DataFrame(trials(options.repeats, options.solver), columns=columns)
    for number, (measure, digits) in enumerate(zip(columns[3:], (3, 0), strict=True)):
        published = [both[number] for both in PUBLISHED.values()]
        index = pd.MultiIndex.from_tuples(PUBLISHED, names=columns[:2])
        tables = {"published mean": pd.DataFrame(published, index, ["MR", "PLS", "NMF-MR"])}
        for average in ("mean", "median"):
            tables[average] = results.pivot_table(measure, columns[:2], "method", average)
        table = pd.concat(tables, axis=1).to_string(float_format=f"{{:.{digits}f}}".format)
        print(f"{measure.capitalize()} on the test rows\n{table}\n")


if __name__ == "__main__":
    main()
