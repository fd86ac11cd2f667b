import pytest

pytest.register_assert_rewrite("tests.helpers.support", "tests.helpers.zoo")
