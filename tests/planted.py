"""Seeded matrices whose structure is known."""

import numpy as np
import pandas as pd
import xarray as xr


def with_spectrum(singular, n, p, seed=0):
    """A centred matrix with exactly these singular values."""
    rng = np.random.default_rng(seed)
    u = rng.standard_normal((n, len(singular)))
    u = np.linalg.qr(u - u.mean(axis=0))[0]
    v = np.linalg.qr(rng.standard_normal((p, len(singular))))[0]
    return (u * singular) @ v.T


def parts(n, p, k, noise=0.05, seed=0):
    """Noisy non-negative data, and the sparse components that made it."""
    rng = np.random.default_rng(seed)
    h = rng.gamma(1.0, size=(k, p)) * (rng.random((k, p)) < 0.4)
    w = rng.gamma(1.0, size=(n, k)) * (rng.random((n, k)) < 0.6) * 0.7 ** np.arange(k)
    return (w @ h) * rng.uniform(1 - noise, 1 + noise, (n, p)), h


def likeness(found, planted):
    """The cosine between the worst-matched planted row and its nearest found one."""
    found, planted = (a / np.linalg.norm(a, axis=1, keepdims=True) for a in (found, planted))
    return np.abs(planted @ found.T).max(axis=1).min()


def ocean(seed=0):
    """A positive (time, lat, lon) field with NaN over land."""
    x = parts(60, 48, 3, seed=seed)[0].reshape(60, 6, 8) + 0.1
    x[:, :2, :3] = np.nan
    coords = {
        "time": pd.date_range("2020-01-01", periods=60),
        "lat": np.linspace(-50, 75, 6),
        "lon": np.arange(8) * 45.0,
    }
    return xr.DataArray(x, coords, name="sst")
