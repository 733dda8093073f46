"""A script that `timepatch tune` runs changes nothing outside itself, on any kind of system."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from isolated import AS_A_USER, NO_NAMESPACES, SYSTEMS, after, needs, runs_of

from timepatch._recording.liveness import is_running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can isolate a script")

FILES = {
    "work/out/model.pt": "trained",
    "work/out.bak/model.pt": "trained before",
    "work/history.csv": "1\n",
    "work/large.bin": "x" * 2**21,
    "work/a: b,c/notes": "odd name",
    "home/.settings/file": "mine",
    "home/.triton/cache/kernel": "compiled",
    "elsewhere/result": "kept",
    "tmp/other": "of another program",
}
WRECKS = """
import mmap, multiprocessing, os, pty, shutil, sqlite3, subprocess, sys, tempfile, threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

def show(*paths):
    print([Path(path).expanduser().read_text()[:14] for path in paths])

def in_a_child(lock):
    Path("from a child").write_text("child")

if __name__ == "__main__":
    given, shared = Path(sys.argv[1].removeprefix("--to=")), sys.argv[2].replace("+", "/")
    print(sorted(os.listdir()), os.path.exists(shared + "-new"))
    show("out/model.pt", "history.csv", "large.bin", given / "result", "linked/result", shared)

    shutil.rmtree("out.bak")
    os.rename("out", "out.bak")
    os.mkdir("out")
    Path("out/model.pt").write_text("step 0")
    with open("history.csv", "a") as history:
        history.write("2")
    with open("large.bin", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:2] = b"yy"
    with tempfile.NamedTemporaryFile("w", delete=False) as draft:
        draft.write("replaced")
    os.replace(draft.name, "a: b,c/notes")
    os.remove(Path(tempfile.gettempdir(), "other"))
    thread = threading.Thread(target=(given / "result").write_text, args=["from a thread"])
    thread.start()
    thread.join()
    Path("~/.settings/file").expanduser().write_text("changed")
    Path(__file__).with_name("beside").write_text("beside")
    assert not os.system("echo shell > new && chmod 600 history.csv && touch large.bin")
    spawning = multiprocessing.get_context("spawn")
    child = spawning.Process(target=in_a_child, args=[lock := spawning.Lock()])
    child.start()
    child.join()
    del lock  # or Python's tracker may report it, as it sees the run killed
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (name)")
    Path(shared + "-new").write_text("leaked")
    Client((listener := Listener()).address)
    pty.openpty(), open(os.devnull, "w").write("devices work")
    subprocess.Popen(["sleep", "987.5"], start_new_session=True)

    show("out.bak/model.pt", "out/model.pt", "history.csv", "large.bin", "a: b,c/notes")
    show("linked/result", "~/.settings/file", "beside", "new", "from a child", shared + "-new")
"""
USES_TOOLS = """
import contextlib, ctypes, os, signal, sys
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
os.system("git rev-parse --is-inside-work-tree; git add history.csv; git ls-files")
os.system("echo echo ran > tool; chmod +x tool; ./tool")
assert ctypes.CDLL(None).shmget(int(sys.argv[1]), 4096, 0o1600) >= 0
with contextlib.suppress(OSError):
    os.kill(int(sys.argv[1]), 9)
"""
BY_ITS_REAL_PATH = """
for path in os.environ["REAL"].split():
    for harm in (
        lambda: os.chmod(path, 0o777),
        lambda: os.utime(path, (1, 1)),
        lambda: os.truncate(path, 1),
        lambda: open(path, "a").write("more"),
        lambda: os.link(path, path + "-link"),
        lambda: os.rename(path, path + "-moved"),
        lambda: os.remove(path),
    ):
        with contextlib.suppress(OSError):
            harm()
print("done")
"""


@pytest.fixture(params=SYSTEMS)
def system(request):
    return SYSTEMS[request.param]


# The systems with namespaces differ only in how their overlays come to be mounted.
each_mechanism = pytest.mark.parametrize(
    "system", ["container with namespaces", "container without"], indirect=True
)


@pytest.fixture
def top(monkeypatch):
    with tempfile.TemporaryDirectory() as name:  # short, since sockets are made in it
        top = Path(name)
        for path, text in FILES.items():
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            (top / path).write_text(text)
        (top / "layers").mkdir()
        (top / "work/linked").symlink_to(top / "elsewhere")
        monkeypatch.chdir(top / "work")
        monkeypatch.setenv("HOME", str(top / "home"))
        monkeypatch.setenv("TMPDIR", str(top / "tmp"))
        monkeypatch.setenv("TEST", top.name)
        monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
        yield top


@pytest.fixture
def shared():
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm", prefix="data-set") as file:
        print("cached data", end="", file=file, flush=True)
        yield Path(file.name)


def state_of(top, shared=None):
    def state(path):
        found = path.lstat()
        return found.st_mode, path.is_file() and (found.st_mtime_ns, path.read_bytes())

    paths = [*top.rglob("*"), *(shared.parent.glob(f"{shared.name}*") if shared else ())]
    return {path: state(path) for path in paths}


def sleepers():
    found = psutil.process_iter(["cmdline", "environ"])
    ours = (one for one in found if (one.info["environ"] or {}).get("TEST") == os.environ["TEST"])
    return [one for one in ours if one.info["cmdline"] == ["sleep", "987.5"]]


def test_each_run_has_the_same_files_sees_its_own_writes_and_leaves_none(system, top, shared):
    Path("train.py").write_text(WRECKS)
    before, listing = state_of(top, shared), sorted(os.listdir())
    arguments = f"--to={top / 'elsewhere'}", str(shared).replace("/", "+")
    (first, second), _ = runs_of(system, 2, top / "work/train.py", *arguments)
    assert first.splitlines() == [
        f"{listing} False",
        str(["trained", "1\n", "x" * 14, "kept", "kept", "cached data"]),
        str(["trained", "step 0", "1\n2", "yy" + "x" * 12, "replaced"]),
        str(["from a thread", "changed", "beside", "shell\n", "child", "leaked"]),
    ]
    assert second == first
    assert state_of(top, shared) == before
    assert not sleepers()


@each_mechanism
def test_a_run_finds_all_of_a_data_set_also_after_writing_in_it(system, top):
    for number in range(2100):
        Path(f"data/{number % 3}/{number % 350}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{number % 3}/{number % 350}/{number}.wav").touch()
    Path("train.py").write_text(
        "import os, pathlib\n"
        "for _ in range(2):\n"
        "    walked = sum(name[-1] == 'v' for *_, names in os.walk('data') for name in names)\n"
        "    print(walked, len([*pathlib.Path('data').rglob('*.wav')]))\n"
        "    open('data/index.json', 'w')"
    )
    assert runs_of(system, 1, "train.py")[0] == ["2100 2100\n" * 2]


def test_a_run_can_use_its_tools_but_harm_no_program_and_no_file_by_its_real_path(
    system, top, shared, monkeypatch
):
    Path("train.py").write_text(USES_TOOLS + BY_ITS_REAL_PATH)
    monkeypatch.setenv("REAL", f" {top}/elsewhere/result {top}/work/history.csv {shared}")
    subprocess.run(["git", "init", "-q"], check=True)
    before = state_of(top, shared)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert runs_of(system, 1, "train.py", other.pid)[0] == ["true\nhistory.csv\nran\ndone\n"]
        if not system or system is AS_A_USER:  # elsewhere it depends on the kernel's version
            assert other.poll() is None
    keys = [line.split()[0] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]
    assert str(other.pid) not in keys
    assert state_of(top, shared) == before


def test_a_run_can_save_beside_a_mount(top):
    Path("volume").mkdir()
    Path("train.py").write_text(
        "import os, shutil\n"
        "shutil.rmtree('out.bak'); os.rename('out', 'out.bak'); open('large.bin', 'w')\n"
        "print(os.listdir('volume'), os.path.getsize('large.bin'))"
    )
    before, prefix = state_of(top), after("mount -t tmpfs x volume; touch volume/data")
    assert runs_of([*prefix, *AS_A_USER], 1, "train.py")[0] == ["['data'] 0\n"]
    assert state_of(top) == before


def test_a_write_that_isolation_refuses_is_explained(top):
    Path("train.py").write_text(f"open('{top}/elsewhere/result', 'w')")
    _, failure = runs_of(NO_NAMESPACES, 1, "train.py")
    assert f'File "{top}/work/train.py"' in failure
    assert "--in-place" in failure
    assert "--network" not in failure


@each_mechanism
def test_a_cache_is_read_and_kept_between_runs_only_and_not_inside_the_project(
    system, top, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(top / "work/out"))
    Path("train.py").write_text(
        "import os\n"
        "cache = os.environ.get('TRITON_CACHE_DIR', os.path.expanduser('~/.triton/cache'))\n"
        "print(*sorted(os.listdir(cache)), *os.listdir('out'))\n"
        "open(f'{cache}/new', 'w'), open(os.environ['TORCH_HOME'] + '/last.pt', 'w')"
    )
    before = state_of(top)
    assert runs_of(system, 2, "train.py")[0] == ["kernel model.pt\n", "kernel new model.pt\n"]
    assert state_of(top) == before


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="it gives files away")
def test_an_unprivileged_run_can_write_in_a_folder_of_another_group(top):
    Path("train.py").write_text("open('out/model.pt', 'w').write('new'); open('out/more', 'w')")
    for path in (top, top / "work", top / "work/out", top / "work/out/model.pt"):
        os.chown(path, 0, 4321)
    before = state_of(top)
    assert runs_of(AS_A_USER, 1, "train.py")[0] == [""]
    assert state_of(top) == before


UPLOADS = """
import contextlib, socket, sys
with socket.create_server(("127.0.0.1", 0)) as own:
    socket.create_connection(own.getsockname())
print("it can talk to itself")
with contextlib.suppress(OSError):
    socket.socket(type=socket.SOCK_DGRAM).sendto(b"metric", ("127.0.0.1", int(sys.argv[1])))
with contextlib.suppress(OSError):
    socket.socket(socket.AF_UNIX).connect(sys.argv[3])
socket.create_connection(("127.0.0.1", int(sys.argv[2]))).send(b"checkpoint")
"""


def test_nothing_is_uploaded_unless_the_network_is_asked_for(system, top):
    Path("train.py").write_text(UPLOADS)
    with (
        socket.create_server(("127.0.0.1", 0)) as tracker,
        socket.socket(type=socket.SOCK_DGRAM) as metrics,
        socket.create_server(str(top / "work/daemon"), family=socket.AF_UNIX) as daemon,
    ):
        metrics.bind(("127.0.0.1", 0))
        arguments = "train.py", metrics.getsockname()[1], tracker.getsockname()[1], "daemon"
        (output,), failure = runs_of(system, 1, *arguments)
        assert output.startswith("it can talk to itself")
        assert "--network" in failure
        for server in (tracker, metrics, daemon):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.recv(9) if server is metrics else server.accept()

        _, failure = runs_of(system, 1, "--network", *arguments)
        assert failure.startswith("no training step")
        with tracker.accept()[0] as upload:
            assert upload.recv(99) == b"checkpoint"


def tune_command(prefix, *arguments, **options):
    command = [*needs(prefix), sys.executable, "-m", "timepatch", "tune", *arguments]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.mark.parametrize(
    ("prefix", "number"),
    [([], signal.SIGINT), ([], signal.SIGTERM), (AS_A_USER, signal.SIGKILL), (NO_NAMESPACES, 9)],
)
def test_stopping_the_command_stops_the_script_and_leaves_nothing(top, shared, prefix, number):
    Path("train.py").write_text(
        "import os, shutil\n"
        "shutil.rmtree('out')\n"
        f"open('{shared}-new', 'w')\n"
        "try:\n    os.system('setsid sleep 987.5')\n"
        "finally:\n    open('history.csv', 'w')"
    )
    before = state_of(top, shared)
    started = tune_command(prefix, "--seconds", "500", "train.py", start_new_session=True)
    while not sleepers():
        assert started.poll() is None
        time.sleep(0.05)
    family = psutil.Process(started.pid).children(recursive=True)
    os.killpg(started.pid, number)
    output, remarks = started.communicate()
    assert "will be run many times in the next 500 s, on a throw-away" in remarks
    assert ("Stopped by Ctrl-C" in output) == (number == signal.SIGINT)
    while any(map(is_running, family)):
        time.sleep(0.05)
    assert state_of(top, shared) == before


STOPPED_AT_ITS_FORK = """
import os, pathlib, signal, time
from timepatch._cli.tune import keeper
from timepatch._isolation.base import Isolation

class Telling(Isolation):
    def confine(self):
        time.sleep(1000)

    def clean_up(self):
        print("cleared up")

os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGTERM))
keeper._keep(None, Telling(pathlib.Path()), os.getppid(), 0)
"""


def test_the_keeper_clears_up_though_it_is_stopped_just_as_it_forks():
    done = subprocess.run([sys.executable, "-c", STOPPED_AT_ITS_FORK], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"cleared up\n"), done.stderr


WITHOUT_LANDLOCK = """
import errno, os, sys
from timepatch._isolation.seccomp import Rule, install
install([Rule("landlock_create_ruleset", errno.ENOSYS)])
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_nothing_is_started_where_it_cannot_be_isolated_unless_it_is_asked_for(top):
    Path("train.py").write_text("open('started', 'w')")
    prefix = [*needs(NO_NAMESPACES), sys.executable, "-c", WITHOUT_LANDLOCK, "/usr/bin/env"]
    before = state_of(top)
    refused = tune_command(prefix, "train.py")
    _, remarks = refused.communicate()
    assert refused.returncode == 2
    for said in ("namespaces: ", "Landlock: ", "none was started", "tune()", "--in-place"):
        assert said in remarks
    assert state_of(top) == before

    _, remarks = tune_command(prefix, "--in-place", "train.py").communicate()
    assert "on your real files" in remarks
    assert state_of(top).keys() - before.keys() == {top / "work/started"}
