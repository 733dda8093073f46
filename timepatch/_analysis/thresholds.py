"""The thresholds and limits that several parts of the analysis judge by."""

MOSTLY = 0.5  # a share that outweighs all the rest together
NO_TIME = 1e-9  # seconds; finer than the clock, so only what sums of floats leave over
# New objects between collections. Python's own 700 or 2,000 are fewer than one batch may make.
GC_THRESHOLD = 100_000
