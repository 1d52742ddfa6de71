"""For the files cases_*.py, which every rank of a job runs. test_module.py starts those jobs."""

import pytest

pytest.register_assert_rewrite("plain", "plain_trainers")


@pytest.fixture
def folder(tmp_path):
    """The same on all ranks."""
    import sluice

    return sluice.all_gather(tmp_path)[0]
