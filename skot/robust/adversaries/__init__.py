"""The adversary's exact best response to a given linear model, for each loss."""
