"""Non-negative forecasts: a few factors that all locations share, plus terms of their own."""
