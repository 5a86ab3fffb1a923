import pytest

pytest.register_assert_rewrite("tests.integrations.transformers.twins")
