"""One fit function for each kind of target, and the stages that they share."""
