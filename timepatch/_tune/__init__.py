"""Try changes on a training job, and keep those that make it faster.

`search` decides what to measure, and never touches the job. A `RepeatableJob` runs one `Plan` at a
time, in this process or in a script's own, under the same `Trial`. Nothing that `search` imports
needs torch, since the command line leaves that to the script's processes.

`changes` has all that can be tried. `offers` picks those that suit the job's `Facts`, and `moves`
combines them by what the `Bench` has measured so far.

A trial runs one step unchanged, makes its changes, and compares the next step's loss, gradients and
update with the unchanged job's. Batches that workers loaded during warm-up are thrown away before
timing. Picking the fastest of many noisy trials overstates the gain, so only a fresh measurement of
the chosen set is claimed.
"""
