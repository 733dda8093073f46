import importlib.util
from pathlib import Path

import pytest

nbformat = pytest.importorskip("nbformat")
kernel = pytest.importorskip("notebook_kernel", exc_type=ModuleNotFoundError)

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"

# Collections would take a quarter of the time that a new kernel spends on its imports.
RARE_COLLECTIONS = "import gc; gc.set_threshold(100_000)"
SET_UP = """
import os, signal, time
import torch
from torch.utils.data import DataLoader

%load_ext timepatch

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(4)

class Net(torch.nn.Linear):
    interrupt = False

    def forward(self, x):
        if self.interrupt:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        return super().forward(x)

def train(interrupt_at=None):
    model = Net(4, 1)
    loader = DataLoader(Numbers(), 2, num_workers=1, multiprocessing_context="fork")
    for step, x in enumerate(loader):
        model.interrupt = step == interrupt_at
        model(x).sum().backward()

def state():
    from torch.nn.modules import module
    from torch.utils.data import dataloader

    iterators = dataloader._MultiProcessingDataLoaderIter.__mro__
    owners = (Numbers, Net, torch.nn.Module, torch.Tensor, torch.autograd, DataLoader, *iterators)
    hooks = {name: len(hooks) for name, hooks in vars(module).items()
             if name.startswith("_global") and isinstance(hooks, dict)}
    return [dict(vars(owner)) for owner in owners], hooks

train()
untimed = state()
"""
RERUNS = (
    "%%timepatch first\ntrain()",
    "%%timepatch interrupted\ntrain(interrupt_at=2)",
    "%%timepatch\ntrain()\n1 / 0",
    "%reload_ext timepatch",
    "%%timepatch last\ntrain()",
    """
# A pause adds a row to either of these stages.
calls = [run.to_dataframe().query("stage not in ('gc', 'sampler')") for run in (first, last)]
counts = [each["name"].astype(str).value_counts().to_dict() for each in calls]
print(counts[0] == counts[1] or counts, counts[1]["Numbers.__getitem__"], len(interrupted.steps()))
print(state() == untimed)
    """,
)
KINDS_OF_CELL = (
    "%%timepatch\nfolder = %pwd\ndef double(x): return 2 * x\ndouble(21)",
    "%%timepatch\ndouble(21);",
    "%%timepatch run --skip 1 --steps 2 --depth 0\ntrain()",
    "%%timepatch\ndef broken(:",
    "%%timepatch 2fast\nprint('ran')",
    "print(folder == os.getcwd(), run.steps()['step'].tolist(), state() == untimed)",
)


@pytest.fixture(scope="module")
def executed(tmp_path_factory):
    """The cells of each group. One kernel runs them all, and so imports torch once."""
    groups = {
        sources: [nbformat.v4.new_code_cell(source.strip()) for source in sources]
        for sources in ((RARE_COLLECTIONS, SET_UP), RERUNS, KINDS_OF_CELL)
    }
    notebook = nbformat.v4.new_notebook()
    notebook.cells = [cell for cells in groups.values() for cell in cells]
    kernel.execute(notebook, tmp_path_factory.mktemp("cells"), allow_errors=True)
    assert kernel.errors(notebook.cells[1]) == []
    return groups


# A recording of each, and a call in it. Which rows a page shows depends on their times.
RECORDED = {
    "pandas_analysis": ("run", "Samples.__getitem__"),
    "slow_loader": ("after", "SlowStorage.__getitem__"),
    "fastai_learner": ("training", "Flip"),
}


@pytest.mark.skipif(not importlib.util.find_spec("fastai"), reason="needs fastai")
def test_the_notebooks_run(tmp_path):
    """One kernel imports the libraries once, and forgets its variables after each notebook."""
    in_turn = [RARE_COLLECTIONS]
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        variable, call = RECORDED[path.stem]
        check = f"assert {call!r} in set({variable}.to_dataframe()['name'])"
        in_turn += [*(cell.source for cell in cells), check, "%reset -f"]
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, in_turn)])
    for cell in kernel.execute(notebook, tmp_path).cells:
        assert "TimepatchWarning" not in kernel.printed(cell, "stderr")
        assert len(kernel.shown(cell, "image/png")) == cell.source.count(".plot(")
    assert list(tmp_path.iterdir()) == []


def test_rerunning_or_interrupting_a_cell_leaves_nothing_behind(executed):
    first, interrupted, failed, again, reloaded, check = executed[RERUNS]
    assert kernel.errors(interrupted) == ["KeyboardInterrupt"]
    assert kernel.errors(failed) == ["ZeroDivisionError"]
    assert kernel.errors(again) == []
    for cell in (first, interrupted, failed, reloaded):
        (report,) = kernel.shown(cell, "text/html")
        assert "step" in report
    assert kernel.printed(check) == "True 8 3\nTrue\n", check.outputs


def test_a_timed_cell_behaves_as_a_cell(executed):
    valued, silenced, windowed, broken, misnamed, check = executed[KINDS_OF_CELL]
    assert kernel.shown(valued)[-1] == "42"
    assert "42" not in kernel.shown(silenced)
    assert kernel.errors(windowed) == []
    assert kernel.errors(broken) == ["SyntaxError"]
    assert "'2fast' cannot be the name" in kernel.printed(misnamed, "stderr")
    assert kernel.printed(misnamed) == ""
    assert kernel.printed(check) == "True [1, 2] True\n"
