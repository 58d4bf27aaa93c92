"""One training step, as a pure function of the weights."""
