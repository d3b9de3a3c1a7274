"""kubectl, the tests' own view of a cluster: it shares no code with muster's client."""

import json
import subprocess

import yaml

from tests.support.tools import tool


class Kubectl:
    def __init__(self, kubeconfig, namespace="default"):
        self.kubeconfig = kubeconfig
        cache = kubeconfig.with_name("kubectl-cache")
        self._command = [tool("kubectl"), "--kubeconfig", kubeconfig, "--cache-dir", cache, "--namespace", namespace]

    def __call__(self, *arguments, input=None, check=True):
        """Returns stdout."""
        done = subprocess.run([*self._command, *arguments], input=input or "", capture_output=True, text=True)
        assert done.returncode == 0 or not check, f"kubectl {' '.join(arguments)}: {done.stderr}"
        return done.stdout

    def get(self, *arguments):
        """A list of objects, which is empty where none is found: get("pods", "-l", "a=b"), get("job/name")."""
        found = json.loads(self("get", *arguments, "--ignore-not-found", "-o", "json") or '{"items": []}')
        return found.get("items", [found])

    def apply(self, *documents):
        self("apply", "-f", "-", input=yaml.safe_dump_all(documents))
