"""Tells from their text which of a project's Python files are distributed tests and training scripts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath

# Each with the call by which a process joins a group.
FRAMEWORKS = {
    "torch": re.compile(r"\b(init_process_group|init_device_mesh|deepspeed\.init_distributed)\("),
    "jax": re.compile(r"\bjax\.distributed\.initialize\("),
}
_IS_DISTRIBUTED = re.compile(r"torch\.distributed|from torch import distributed|strategy=(['\"]ddp|DDP)")
_STARTS_WORKERS = re.compile(
    r"\b(spawn|start_processes|elastic_launch|notebook_launcher|Process|Popen|Pool)\(|MultiProcessTestCase"
    r"|\btorchrun['\"]|strategy=(['\"]ddp|DDP)|@with_comms"
)
# A group with a rank or a store of its own making has nothing to do with the launcher's.
_OWN_GROUP = re.compile(r"\b(rank|world_size)=\d|\bstore=|environ\[.(MASTER_PORT|RANK).\] *=[^=]")
_READS_ITS_RANK = re.compile(r"(environ\[|environ\.get\(|getenv\().(LOCAL_)?RANK.(?!\] *=[^=])")
_USES_GPUS = re.compile(r"""['"](nccl|cuda)\b|\.cuda\(""")
_HAS_TESTS = re.compile(r"^ {0,4}(async )?def test", re.MULTILINE)


@dataclass
class Code:
    # By framework: test files, or folders whose conftest.py does it for them, that join their launcher's group.
    rank_tests: dict[str, list[str]] = field(default_factory=dict)
    spawning_tests: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)
    # Those of the above that use a GPU without asking whether there is one.
    need_gpus: set[str] = field(default_factory=set)


def read_code(files: Mapping[str, str]) -> Code:
    """`files` is {path: text}."""
    code = Code()
    helpers = {
        PurePosixPath(file).stem
        for file, text in files.items()
        if "test" in file and not _is_test(file, text) and _IS_DISTRIBUTED.search(text) and _STARTS_WORKERS.search(text)
    }
    for file, text in files.items():
        if "distributed" in text or "DDP" in text or "ddp" in text:
            _note(code, file, text, helpers)
    return code


def _is_test(file: str, text: str) -> bool:
    path = PurePosixPath(file)
    return (path.match("test_*.py") or path.match("*_test.py")) and _HAS_TESTS.search(text) is not None


def _note(code: Code, file: str, text: str, helpers: set[str]) -> None:
    """`helpers` are the modules that start workers for tests."""
    path, is_test = PurePosixPath(file), _is_test(file, text)
    framework = next((name for name, call in FRAMEWORKS.items() if call.search(text)), None)
    imported = re.findall(r"\w+", " ".join(re.findall(r"^(?:from|import) .*", text, re.MULTILINE)))
    on_its_own = (
        _STARTS_WORKERS.search(text)
        or not helpers.isdisjoint(imported)
        or (framework and _OWN_GROUP.search(text) and not _READS_ITS_RANK.search(text))
    )
    if is_test and on_its_own and _IS_DISTRIBUTED.search(text):
        code.spawning_tests.append(file)
    elif not framework or on_its_own:
        return
    elif is_test or path.name == "conftest.py":
        file = file if is_test else str(path.parent)
        code.rank_tests.setdefault(framework, []).append(file)
    elif framework == "torch" and ("__main__" in text or "def " not in text or "train" in path.stem):
        code.scripts.append(file)
    if "gpu" in file or (_USES_GPUS.search(text) and "is_available(" not in text):
        code.need_gpus.add(file)
