"""Turn raw rows into the tables of a recording.

Each read builds the tables anew. Nesting, self time and batch membership are worked out with NumPy
from the rows' intervals. A monitored run is built a part at a time, from its backlog.
"""
