"""What travels to the nodes."""

import hashlib
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from muster.core.errors import BadInput
from muster.model.job import Checkout, Repository
from muster.run.payload import pack
from tests.support.repo import Repo

TOKEN = "ghs_notarealtoken"


def packed(root, checkout=None, exclude=(), **options):
    return pack(root, checkout or Checkout(), root.parent / "payloads", exclude=exclude, **options)


def shipped(root, checkout=None, **options):
    with tarfile.open(packed(root, checkout, **options).path) as archive:
        names = [each.name for each in archive if not each.isdir()]
    return {name.removeprefix("work/") for name in names if name.startswith("work/")}


def unpacked(payload, folder):
    folder.mkdir()
    subprocess.run(["tar", "-xf", payload.path, "-C", folder], check=True)
    return folder / "work"


def untracked(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")


def test_which_files_travel(repo):
    repo.write({".gitignore": "*.bin\nbuild/\n", "a.py": "", "gone.py": "", ".github/muster/x": "", ".github/y": ""})
    (repo.root / "gone.py").unlink()
    untracked(repo.root, "new é.py", "w.bin", "build/o", "build/.git/config", "made.bin", "gha-creds-1.json")
    untracked(repo.root, "out/cell/log", "outer", "muster-results/log")
    os.mkfifo(repo.root / "build/pipe")
    usual = {".gitignore", "a.py", ".github/y", "new é.py", "outer"}
    assert shipped(repo.root, exclude=[repo.root / "out"]) == usual
    more = shipped(
        repo.root, Checkout(include=("build", "w.*", "out")), exclude=[Path("out")], extra=[Path("made.bin")]
    )
    assert more == usual | {"build/o", "w.bin", "made.bin"}
    with pytest.raises(BadInput, match=r"checkout\.include: nothing matches `data/\*`"):
        packed(repo.root, Checkout(include=("data/*",)))


def test_files_arrive_as_they_are_and_the_libraries_import(repo, tmp_path):
    long = "/".join(["folder" * 10] * 4) + "/file"
    repo.write({"run.sh": "#!/bin/sh\n", "plain": "old", long: "deep", "moved/file": ""})
    (repo.root / "plain").write_text("edited")
    (repo.root / "link").symlink_to("plain")
    (repo.root / "moved").rename(tmp_path / "outside")
    (repo.root / "moved").symlink_to(tmp_path / "outside")
    Path(os.fsdecode(bytes(repo.root) + b"/latin-\xe9")).write_text("bytes")

    payload = packed(repo.root)
    assert (payload.sha256, payload.size) == (
        hashlib.sha256(payload.path.read_bytes()).hexdigest(),
        payload.path.stat().st_size,
    )
    assert packed(repo.root) == payload
    assert "moved/file" not in shipped(repo.root)
    work = unpacked(payload, tmp_path / "node")
    assert [(work / name).read_text() for name in ("plain", long, "latin-\udce9")] == ["edited", "deep", "bytes"]
    assert os.readlink(work / "link") == "plain"
    assert os.access(work / "run.sh", os.X_OK) and not os.access(work / "plain", os.X_OK)
    assert (work.parent / "runtime/muster_agent/spec.py").is_file()
    assert not (work.parent / "runtime/lib").exists()
    work = unpacked(packed(repo.root, results=tmp_path / "results"), tmp_path / "measured")
    subprocess.run([sys.executable, "-S", "-c", "import coverage, tomli"], cwd=work.parent / "runtime/lib", check=True)


def test_enough_of_packaging_travels_to_compare_versions(repo, tmp_path):
    runtime = unpacked(packed(repo.write({"a": ""}).root), tmp_path / "node").parent / "runtime"
    compare = (
        "from muster_agent.versions import mismatch\n"
        "for specifier in ('==2.8.*', '>=2.8,!=2.9.0', '~=2.7', '===2.8.0a0+nv25.6', '<2.8'):\n"
        "    wanted = dict(label='t', package='t', written=specifier, specifier=specifier, variant='')\n"
        "    print(mismatch(wanted, {'packages': {'t': '2.8.0a0+nv25.6'}}) or 'agrees')"
    )
    done = subprocess.run([sys.executable, "-S", "-c", compare], cwd=runtime, capture_output=True, text=True)
    assert done.stdout == "agrees\n" * 4 + "t is 2.8.0a0+nv25.6, but the matrix says <2.8\n", done.stderr


def test_without_a_checkout_only_the_runtime_travels(repo, tmp_path):
    payload = pack(repo.write({"a": ""}).root, None, tmp_path / "payloads", exclude=())
    assert list(unpacked(payload, tmp_path / "node").iterdir()) == []


def test_outside_git_and_below_its_top(project, repo):
    project.write({".gitignore": "*.bin", "a.py": "", "w.bin": "", ".venv/x": "", ".env": ""})
    assert shipped(project.root) == {".gitignore", "a.py"}
    assert not (project.root / ".git").exists()
    repo.write({".gitignore": "*.bin\nignored/", "top.py": "", "sub/a.py": "", "sub/w.bin": "", "ignored/b.py": ""})
    assert shipped(repo.root / "sub") == {"a.py"}
    assert shipped(repo.root / "ignored") == {"b.py"}


@pytest.mark.parametrize("shallow", [False, True])
def test_history_travels_without_credentials(repo, tmp_path, shallow):
    repo.write({"a": "1"}).write({"a": "2"}).git("tag", "-a", "-m", "One", "v1")
    if shallow:  # and detached, as actions/checkout leaves a pull request
        repo.git("clone", "-q", "--depth=1", repo.root.as_uri(), str(tmp_path / "clone"))
        repo.root = tmp_path / "clone"
        repo.git("checkout", "-q", "--detach")
    repo.git("config", "remote.origin.url", f"https://x-access-token:{TOKEN}@example.com/o/r")
    repo.git("config", "http.https://example.com/.extraheader", f"AUTHORIZATION: basic {TOKEN}")
    commit = repo.git("rev-parse", "HEAD")

    payload = packed(repo.root, Checkout(git=True, include=(".git", ".")))
    assert TOKEN.encode() not in payload.path.read_bytes()
    repo.root = unpacked(payload, tmp_path / "node")
    assert (repo.git("rev-parse", "HEAD"), repo.git("describe"), repo.git("status", "--short")) == (commit, "v1", "")
    assert repo.git("rev-list", "--count", "HEAD") == ("1" if shallow else "2")
    assert repo.git("branch", "--show-current") == ("" if shallow else "main")
    assert repo.git("config", "remote.origin.url") == "https://example.com/o/r"


def test_submodules_and_other_repositories(repo, tmp_path, monkeypatch):
    for name, value in {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always"}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    other = Repo(tmp_path, "other").write({"old.py": ""})
    other.git("tag", "v1")
    other.write({"new.py": ""})
    repo.git("submodule", "add", "-q", other.root.as_uri(), "lib")
    repo.commit().git("submodule", "deinit", "-q", "--force", "lib")

    assert shipped(repo.root) == {".gitmodules"}
    checkout = Checkout(submodules=True, repos=(Repository(other.root.as_uri(), "x/y", "v1"),))
    assert shipped(repo.root, checkout) == {".gitmodules", "lib/old.py", "lib/new.py", "x/y/old.py"}
    with pytest.raises(BadInput, match="already has lib; choose another `path`"):
        packed(repo.root, Checkout(repos=(Repository(other.root.as_uri(), "lib"),)))
    with pytest.raises(BadInput, match=r"checkout\.repos: fetching .* couldn't find remote ref v2"):
        packed(repo.root, Checkout(repos=(Repository(other.root.as_uri(), "z", "v2"),)))


def test_only_what_shrinks_is_compressed(repo):
    (repo.root / "data").write_bytes(os.urandom(6 << 20))
    assert packed(repo.root).path.suffix == ".tar"
    (repo.root / "data").write_bytes(b"a line of text\n" * (1 << 19))
    payload = packed(repo.root)
    assert payload.path.suffix == ".gz" and payload.size < 2 << 20
    assert shipped(repo.root) == {"data"}


def test_a_checkout_of_too_many_files_is_refused(repo, monkeypatch):
    monkeypatch.setattr("muster.run.checkout.MAX_CHECKOUT_FILES", 2)
    untracked(repo.root, "data/1", "data/2", "data/3")
    with pytest.raises(BadInput, match="more than 2 files, the last of them in data"):
        packed(repo.root)


def test_a_huge_checkout_is_refused_before_it_is_read(repo):
    untracked(repo.root, "weights/model")
    os.truncate(repo.root / "weights/model", 1 << 40)
    with pytest.raises(BadInput, match=r"more than 2 GiB, most of it in weights; .* \.gitignore"):
        packed(repo.root)
    assert list((repo.root.parent / "payloads").iterdir()) == []


def test_links_into_the_checkout_lead_into_the_copy(repo, tmp_path, capsys):
    repo.write({"real/f": "original", "deep/er/x": "", ".gitignore": "cache/"})
    untracked(repo.root, "cache/f")
    (tmp_path / "alias").symlink_to(repo.root)
    targets = {"a": repo.root / "real", "deep/er/b": tmp_path / "alias/real", "c": "../repo/real"}
    for name, target in {**targets, "top": repo.root, "cached": repo.root / "cache", "data": "/data"}.items():
        (repo.root / name).symlink_to(target)

    work = unpacked(packed(repo.root), tmp_path / "node")

    assert {(work / name).resolve() for name in [*targets, "top/real"]} == {work / "real"}
    assert [os.readlink(work / name) for name in ("cached", "data")] == ["cache", "/data"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cached is a link to cache, which is not shipped" in warning


def test_a_repository_of_another_owner_is_refused_with_the_cure(repo, monkeypatch):
    repo.write({"sub/a.py": ""})
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    for folder in (repo.root, repo.root / "sub"):
        with pytest.raises(BadInput, match=f"belongs to another user.*--add safe.directory {repo.root}`"):
            pack(folder, Checkout(), repo.temp, exclude=())


def test_a_checked_out_submodule_that_stays_behind_is_mentioned(repo, tmp_path, capsys):
    other = Repo(tmp_path, "other").write({"a.py": ""})
    repo.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", other.root.as_uri(), "lib")
    for checkout in (Checkout(submodules=True), Checkout(include=("lib",))):
        assert "lib/a.py" in shipped(repo.root, checkout)
    assert capsys.readouterr().err == ""
    assert "lib/a.py" not in shipped(repo.root)
    assert (
        "submodule lib is checked out here, but not shipped; `checkout: {submodules: true}`" in capsys.readouterr().err
    )
