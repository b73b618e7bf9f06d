"""A column and its latent variable: supports, curves, ties and missing cells."""
