"""Seeded counts with commuters, weekend visitors and a level that drifts from day to day."""

import numpy as np
import pandas as pd


def city(days=28, places=6, seed=0, start="2025-03-03", tz=None):
    rng = np.random.default_rng(seed)
    times = pd.date_range(start, periods=days * 24, freq="h", tz=tz, name="time")
    hour, working = times.hour.to_numpy(), times.day_of_week < 5
    shapes = [
        np.exp(-((hour - 8) ** 2) / 4) * working,
        np.exp(-((hour - 18) ** 2) / 6) * working,
        np.exp(-((hour - 13) ** 2) / 12) * ~working,
    ]
    mix = 200 * (np.eye(3)[np.arange(places) % 3] + 0.1 * rng.random((places, 3)))
    level = np.repeat(rng.lognormal(0, 0.15, days), 24)[:, None]
    counts = rng.poisson(level * (np.transpose(shapes) @ mix.T + 5))
    return pd.DataFrame(counts.astype(float), times, [f"p{i}" for i in range(places)])
