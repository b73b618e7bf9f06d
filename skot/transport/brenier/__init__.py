"""The Brenier map ∇g between weighted float arrays: the ICNN, its conjugate and the solvers."""
