"""A real Jupyter kernel that runs this very interpreter, whatever kernels the machine has."""

import os

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient


def execute(notebook, folder, **options):
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook, manager, timeout=300, resources={"metadata": {"path": str(folder)}}, **options
    )
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    variables.pop("MPLBACKEND", None)  # the kernel chooses its inline backend
    return client.execute(cleanup_kc=True, env=variables)


def shown(cell, kind="text/plain"):
    return [output.data[kind] for output in cell.outputs if kind in output.get("data", {})]


def printed(cell, stream="stdout"):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def errors(cell):
    return [output.ename for output in cell.outputs if output.output_type == "error"]
