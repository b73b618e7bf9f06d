"""The scikit-learn interface of the DRO solvers."""
