"""Turn raw rows into the tables of a recording."""
