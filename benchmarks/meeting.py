"""What muster adds to each test: 2,000 trivial tests on two ranks, against two plain pytests side by side."""

import sys

from benchmarks.timing import compare, medians, muster_seconds, project, seconds

FILES, TESTS_PER_FILE = 20, 100
TESTS = FILES * TESTS_PER_FILE
MODULE = "".join(f"def test_{n}():\n    assert {n} + 1 > {n}\n\n\n" for n in range(TESTS_PER_FILE))
# No rank finds byte code of the tests, since its checkout is new. So the baseline must not leave any either.
PYTEST = ["-m", "pytest", "-p", "no:cacheprovider"]
NO_BYTE_CODE = {"PYTHONDONTWRITEBYTECODE": "1"}


def main():
    files = {f"test_{n}.py": MODULE for n in range(FILES)}
    job = {"nodes": 2, "launcher": "plain", "pytest": "-p no:cacheprovider"}
    plain = {**job, "coverage": False}
    one = {**plain, "pytest": "-p no:cacheprovider test_0.py::test_0"}
    traced = ["python", "-m", "coverage", "run", "--branch", "--parallel-mode", "--source=.", *PYTEST]
    with project(files, plain=plain, measured=job, one=one) as folder:
        theirs, theirs_traced, theirs_one, ours, measured, ours_one = medians(
            5,
            lambda: seconds([["python", *PYTEST]] * 2, folder, **NO_BYTE_CODE),
            lambda: seconds([traced] * 2, folder, **NO_BYTE_CODE),
            lambda: seconds([["python", *PYTEST, "test_0.py::test_0"]] * 2, folder, **NO_BYTE_CODE),
            lambda: muster_seconds("plain", folder, passed=TESTS),
            lambda: muster_seconds("measured", folder, passed=TESTS),
            lambda: muster_seconds("one", folder, passed=1),
        )
    missed = compare(f"{TESTS} trivial tests without coverage", ours, theirs, 1.5)
    missed |= compare("the same with coverage and its reports", measured, theirs, 2)
    compare("the same, against two plain pytests under `coverage run`", measured, theirs_traced)
    compare("two plain pytests under `coverage run`, against none", theirs_traced, theirs)
    fixed = ours_one - theirs_one
    print(
        f"without coverage, muster adds {fixed:.2f} s once, and {(ours - theirs - fixed) / TESTS * 1e3:.2f} ms a test"
    )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
