"""Independent components: whiten by PCA, converge on a sample, and finish on all rows."""

from dfactor.solvers.ica.separation import Algorithm, Problem, Separation, separate

__all__ = ["Algorithm", "Problem", "Separation", "separate"]
