"""Adversarial training of any torch model. Only this part of `robust` imports torch."""
