"""Keeps Ray and Dask from turning to addresses outside the test. Each Python of their jobs loads it from PYTHONPATH.

Ray's head asks the clouds' metadata services and reports to Ray's makers, even with usage statistics off. Both
libraries look for a route to a public DNS server to learn their own address. They have no option against that, so these
functions are replaced, and the process ends if one is not there. Python is also refused any host outside the job.

`$MUSTER_OUTPUT/guard.log` gets a line for each replacement that was called, and for each refusal.
"""

import importlib.machinery
import os
import socket
import sys


def note(text):
    with open(os.path.join(os.environ["MUSTER_OUTPUT"], "guard.log"), "a") as log:
        log.write(f"{text}\n")


def own_address():
    return os.environ.get("MUSTER_ADDRESS", "127.0.0.1")


# {module: {a function in it: what gives its answer instead}}
REPLACED = {
    "ray._common.network_utils": {"node_ip_address_from_perspective": own_address},
    "ray._common.usage.usage_lib": {
        "get_cloud_from_metadata_requests": lambda: "unknown",
        "UsageReportClient.report_usage_data": lambda: None,
    },
    "ray._private.accelerators.tpu": {"_get_tpu_metadata": lambda: None},
    "distributed.utils": {"_get_ip": own_address},
}


def replace(module, path, answer):
    def replacement(*arguments, **options):
        note(f"replaced {path}")
        return answer()

    parent, _, name = path.rpartition(".")
    owner = getattr(module, parent, None) if parent else module
    if not hasattr(owner, name):
        note(f"missing {path}")
        os._exit(1)
    setattr(owner, name, replacement)


class Replacer:
    """Replaces a module's functions as soon as it has run, before another can import them by name."""

    def find_spec(self, name, path=None, target=None):
        if name not in REPLACED:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            for function, answer in REPLACED[name].items():
                replace(module, function, answer)

        spec.loader.exec_module = exec_module
        return spec


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    own = (None, "", "0.0.0.0", "::", "::1", "127.0.0.1", "localhost", socket.gethostname(), own_address())
    if host not in (*own, *os.environ.get("MUSTER_HOSTS", "").split(",")):
        note(f"refused {host}")
        raise PermissionError(f"the test does not let this job reach {host}")


sys.meta_path.insert(0, Replacer())
sys.addaudithook(refuse_other_hosts)
