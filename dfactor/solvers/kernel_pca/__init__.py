"""Kernel PCA: exact for few rows, and otherwise by the Nystrom method."""

from dfactor.solvers.kernel_pca.embedding import Embedding, embed
from dfactor.solvers.kernel_pca.fitting import KernelPCAProblem, kernel_pca

__all__ = ["Embedding", "KernelPCAProblem", "embed", "kernel_pca"]
