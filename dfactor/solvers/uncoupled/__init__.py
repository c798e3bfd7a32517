"""Factorization from comparisons: the sums of records become a weight and a target per cell."""
