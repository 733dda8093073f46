"""The manager process. Run as a script by `python -I -S`, so it imports only the standard library.

`multiprocessing.Manager()` would either copy the parent's memory or import its `__main__` again.
"""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import tempfile
import threading
from multiprocessing.managers import SyncManager


def main() -> None:
    parent, key = int(sys.argv[1]), bytes.fromhex(sys.stdin.readline())
    name, folder = f"timepatch-{secrets.token_hex(12)}", None
    if sys.platform == "linux":
        address = f"\0{name}"  # an abstract socket leaves no file, however we die
    elif sys.platform == "win32":
        address = rf"\\.\pipe\{name}"
    else:
        folder = tempfile.mkdtemp(prefix="timepatch-")
        address = os.path.join(folder, "socket")
    try:
        server = SyncManager(address, key).get_server()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        over = threading.Event()
        threading.Thread(target=_await_end_of_input, args=(over,), daemon=True).start()
        print(address.encode().hex(), flush=True)
        # Forked workers hold our stdin open, so a killed parent does not always close it.
        # Windows has no fork, and there a virtual environment's launcher stands between us.
        while not over.wait(0.2) and (sys.platform == "win32" or os.getppid() == parent):
            pass
    finally:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _await_end_of_input(over: threading.Event) -> None:
    sys.stdin.readline()
    over.set()


if __name__ == "__main__":
    main()
