"""Try changes on a training job, and keep those that make it faster.

`search` decides what to measure, and never touches the job. A `Job` runs one `Plan` at a time,
in this process or in a script's own, under the same `Trial`. Nothing that `search` imports needs
torch, since the command line leaves that to the script's processes.
"""
