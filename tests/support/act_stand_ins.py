"""Stand-ins for the third-party actions in generated workflows, run by act as `python3 THIS_FILE NAME`.

Artifacts are folders under ARTIFACTS. The actions' documented quirks are kept, since workflows must survive them.
"""

import fnmatch
import glob
import json
import os
import re
import shutil
import sys
from pathlib import Path

INPUTS = {
    "actions/upload-artifact": ("name", "path", "overwrite", "if-no-files-found", "include-hidden-files"),
    "actions/download-artifact": ("name", "pattern", "path", "merge-multiple"),
    "codecov/codecov-action": ("files", "flags", "token", "disable_search", "fail_ci_if_error"),
}


def upload(given, store):
    assert not re.search(r'[":<>|*?\\/\r\n]', given["name"]), "not a legal name for an artifact"
    patterns = [os.path.abspath(line) for line in given["path"].splitlines() if line]
    matches = [Path(each) for pattern in patterns for each in glob.glob(pattern)]
    files = [each for match in matches for each in (match, *match.rglob("*")) if each.is_file()]
    root = Path(os.path.commonpath(patterns))
    root = root if root.is_dir() else root.parent
    if given["include-hidden-files"] != "true":
        files = [each for each in files if not any(part.startswith(".") for part in each.relative_to(root).parts)]
    if not files:
        sys.exit(given["if-no-files-found"] == "error")
    target = store / given["name"]
    if given["overwrite"] == "true":
        shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for file in files:
        copy = target / file.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def download(given, store):
    names = [given["name"]] if given["name"] else fnmatch.filter(os.listdir(store), given["pattern"] or "*")
    merged = given["merge-multiple"] == "true" or len(names) == 1
    for name in names:
        shutil.copytree(store / name, Path(given["path"], "" if merged else name), dirs_exist_ok=True)


def codecov(given, store):
    """Records the upload, and then fails as in an outage."""
    (store.parent / "codecov.json").write_text(json.dumps(given | {"report": Path(given["files"]).read_text()}))
    sys.exit(1)


if __name__ == "__main__":
    action = dict(zip(INPUTS, (upload, download, codecov), strict=True))[sys.argv[1]]
    inputs = {name: os.environ[f"STAND_IN_{number}"] for number, name in enumerate(INPUTS[sys.argv[1]])}
    action(inputs, Path(os.environ["ARTIFACTS"]))
