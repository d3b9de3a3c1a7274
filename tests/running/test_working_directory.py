"""`working-directory`: the command starts there, and all else stays at the root."""

import pytest

from tests.running.jobs import hit_lines, write_job

FILES = {
    "lib/__init__.py": "def two():\n    return 2\n",
    "tests/data.txt": "2",
    "tests/test_it.py": """
        import lib
        def test_reads_beside_itself():
            open("../made.txt", "w").write("made")
            assert int(open("data.txt").read()) == lib.two()
        def test_fails(): assert False
    """,
}


def test_the_command_starts_there_and_paths_in_results_start_at_the_root(repo):
    keys = {"setup": 'test -d tests; export PYTHONPATH="$PWD"', "outputs": ["made.txt"]}
    write_job(repo, files=FILES, pytest="test_*.py", working_directory="./tests/", **keys)

    repo.muster("run", code=1)

    assert [(test["id"], test["outcome"], test["file"]) for test in repo.result()["tests"]] == [
        ("test_it.py::test_reads_beside_itself", "passed", "tests/test_it.py"),
        ("test_it.py::test_fails", "failed", "tests/test_it.py"),
    ]
    assert (repo.cell_folder() / "outputs/node-1/made.txt").read_text() == "made"
    assert hit_lines(repo, "lib/__init__.py") == {1, 2}


def test_a_missing_folder_is_told_by_the_plan_and_fails_the_set_up(repo):
    write_job(repo, files=FILES, run="true", nodes=1, working_directory="test")

    assert "there is no test in the checkout; did you mean `tests`?" in repo.muster("plan").output
    repo.muster("run", code=1)

    assert repo.result()["reason"] == "setup" and "working directory is test," in repo.result()["message"]


@pytest.mark.parametrize("listed_in", ["list.txt", "tests/list.txt"])
def test_a_test_list_is_found_there_or_at_the_root_and_its_tests_start_there(repo, listed_in):
    write_job(repo, files={**FILES, listed_in: "test_*.py\n"}, pytest_each="list.txt", working_directory="tests")

    assert "- - test_it.py" in repo.muster("render").stdout
