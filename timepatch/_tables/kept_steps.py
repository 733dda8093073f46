"""Which steps keep their detail where not all can, both in a folder and in the analysis."""

FIRST_STEPS = 8  # they always do, to show what warm-up was spent on
RANDOM_PER_SLOW = 4  # for each slow step that does, this many are chosen by chance
