"""The labels of samples and features: axes, matching, and a matrix that carries them."""
