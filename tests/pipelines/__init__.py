import pytest

pytest.register_assert_rewrite("tests.pipelines.argo", "tests.pipelines.katib")
