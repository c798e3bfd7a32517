"""Independent components: whiten by PCA, converge on a sample, and finish on all rows."""

from dfactor.solvers.ica.separation import Algorithm, ICAProblem, Separation, separate

__all__ = ["Algorithm", "ICAProblem", "Separation", "separate"]
