import importlib.util

import pytest

pytest.register_assert_rewrite("tests.integrations.nemo.twins")

collect_ignore_glob = [] if importlib.util.find_spec("nemo_automodel") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _comparable():
    from tests.integrations.nemo.twins import comparable

    with comparable():
        yield
