"""While no step comes, find out where the loop and its workers are."""
