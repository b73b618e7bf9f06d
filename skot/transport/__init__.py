"""Optimal transport maps as gradients of input convex neural networks."""
