"""Non-negative matrix factorization, X ~ W H."""
