"""Martingale DRO: fits against the worst perturbation of the features."""
