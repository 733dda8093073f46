"""Run a script under each kind of system: `python isolated.py RUNS [--network] SCRIPT ARGS`."""

import json
import subprocess
import sys
from dataclasses import replace

from timepatch._cli.tune.job import script_job
from timepatch._cli.tune.messages import Script
from timepatch._tune.facts import Facts
from timepatch._tune.plan import UNCHANGED, Plan

AS_A_USER = ["unshare", "--user", "--map-user=1000", "--map-group=1000"]


def after(setup):
    return ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{setup}; exec "$@"', "-"]


NO_NAMESPACES = after("echo 0 > /proc/sys/user/max_user_namespaces")
SYSTEMS = {
    "as it is": [],
    "unprivileged": AS_A_USER,
    # Its temporary folder is an overlay, as the root of a container is, and /proc is masked.
    "container with namespaces": after(
        'cd "$TMPDIR/.."; mkdir -p layers; mount -t tmpfs x layers; mkdir layers/u layers/w; '
        'mount -t overlay x -o "lowerdir=$TMPDIR,upperdir=layers/u,workdir=layers/w" "$TMPDIR"; '
        'mount --bind /dev/null /proc/version; cd "$OLDPWD"'
    ),
    "container without": NO_NAMESPACES,
}


def needs(prefix):
    import pytest  # not at the top, since this file is also the program of every run

    is_there = sys.platform == "linux" and not subprocess.run([*prefix, "true"]).returncode
    if not is_there:
        pytest.skip("this system can't stand in for that one")
    return prefix


def runs_of(prefix, count, *arguments):
    """The output of each run, and what the last says of its failure."""
    command = [*needs(prefix), sys.executable, __file__, str(count), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__":
    count, network = int(sys.argv[1]), sys.argv[2] == "--network"
    outputs = []
    with script_job(Script(sys.argv[2 + network :], network=network)) as job:
        plan = Plan(UNCHANGED, 1e-6, 300)
        if count == 1:  # no run would gain from importing everything twice
            job._drop_preloader()
        for _ in range(count - 1):
            job._run(plan)
            outputs.append(job.output)
            plan = replace(plan, facts=Facts())  # so that the next is forked from the preloader
        failure = job.survey(plan)[0].failure
        print(json.dumps([[*outputs, job.output], failure]))
