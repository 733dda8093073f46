"""Measure a running program. `probe.py` has the interface, and `../_probes.py` the list."""
