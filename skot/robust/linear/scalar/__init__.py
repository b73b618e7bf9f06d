"""Newton's method for a convex loss of one linear output: two classes, or a quantile."""
