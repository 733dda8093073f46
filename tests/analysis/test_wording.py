"""How a file is named in a sentence."""

import pytest

from timepatch._analysis.wording import file_name


@pytest.mark.parametrize(
    ("location", "shown"),
    [
        ("/tmp/ipykernel_412/666300084.py:17", "cell:17"),
        (r"C:\Temp\ipykernel_412\666300084.py", "cell"),
        ("/project/2024.py:17", "2024.py:17"),
    ],
)
def test_a_notebooks_cell_is_not_named_by_its_checksum(location, shown):
    assert file_name(location) == shown
