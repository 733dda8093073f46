"""The thresholds that several parts of the analysis judge by."""

MOSTLY = 0.5  # a share that outweighs all the rest together
NO_TIME = 1e-9  # seconds; finer than the clock, so only what sums of floats leave over
