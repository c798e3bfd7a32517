"""Any container, in memory or lazy, as a matrix or a tensor with its labels."""
