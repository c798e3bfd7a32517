"""Seeded regression problems whose factors are known, and slow references for them."""

import numpy as np


def planted(n=300, q=8, p=15, k=3, seed=0):
    """X, the expected Y, and D. Each component has inputs of its own, so it can be told apart."""
    rng = np.random.default_rng(seed)
    x = rng.gamma(0.7, size=(n, q))
    w = (np.arange(q)[:, None] % k == np.arange(k)) * rng.uniform(0.5, 1.5, (q, k))
    d = rng.gamma(1.0, size=(k, p)) * (rng.random((k, p)) < 0.6)
    d[np.arange(p) % k, np.arange(p)] += 0.3
    return x, x @ w @ d, d


def noisy(*shape, gaps=0.0, seed=0):
    x, mean, _ = planted(*shape, seed=seed)
    rng = np.random.default_rng(seed + 1)
    y = mean * rng.uniform(0.7, 1.3, mean.shape)
    y[rng.random(y.shape) < gaps] = np.nan
    return x, y


def distance(found, wanted):
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def coefficients(model):
    return np.asarray(model.weights_) @ np.asarray(model.components_)


def direct_loss(x, y, b, ridge):
    return np.nansum((y - x @ b) ** 2) + ridge * np.sum((x**2).sum(axis=0)[:, None] * b**2)


def published_iteration(x, y, c, w, d, alpha, beta, gamma):
    eye = np.eye(len(d))
    c = c * (y @ d.T + beta * x @ w) / (c @ (d @ d.T + (alpha + beta) * eye))
    d = d * (c.T @ y) / ((c.T @ c + gamma * eye) @ d)
    return c, w * (x.T @ c) / (x.T @ x @ w), d


def published_loss(x, y, c, w, d, alpha, beta, gamma):
    terms = x @ w - c, y - c @ d, c, d
    return np.dot([beta, 1, alpha, gamma], [np.nansum(term**2) for term in terms])
