"""Replace attributes and put them back exactly. Knows nothing of torch."""
