"""Raw rows, and their way from other processes to the recorder. Knows no torch or pandas."""
