"""The saved file, a monitored run's folder, atomic writes and paths."""
