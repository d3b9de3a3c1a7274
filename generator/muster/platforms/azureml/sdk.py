"""All that muster asks of azure-ai-ml. It takes seconds to import, so only the calls that need it do."""

from __future__ import annotations

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import yaml

from muster.agent.reasons import Reason
from muster.core.errors import BadInput, InfrastructureError, Place, Problem
from muster.core.threads import creating

if TYPE_CHECKING:
    from muster.clients.arm import Arm
    from muster.platforms.azureml.setup import Setup

_CLOUDS = {
    "management.azure.com": "AzureCloud",
    "management.usgovcloudapi.net": "AzureUSGovernment",
    "management.chinacloudapi.cn": "AzureChinaCloud",
}
_CURRENT_CLOUD = "AZUREML_CURRENT_CLOUD"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# (the keys that lead to a field, what is wrong with it)
_FieldErrors = list[tuple[tuple[str, ...], str]]


def load(document: Mapping[str, Any], origin: Path, file: str | None) -> Any:
    """Returns the SDK's job, validated offline. Its paths start from the folder of `origin`; errors name `file`."""
    text = io.StringIO(yaml.safe_dump(dict(document), sort_keys=False))
    return _loaded(lambda: _sdk().load_job(text, relative_origin=str(origin)), file or "muster.yml")


def submit(arm: Arm, setup: Setup, job: Any) -> str | None:
    """Uploads the job's code and local inputs, and creates it. Returns its page in the studio."""
    with _translated(arm):
        address: str | None = _client(arm, setup, transport=_guarded_transport()).jobs.create_or_update(job).studio_url
    return address


def begin_workspace(arm: Arm, setup: Setup, tags: Mapping[str, str]) -> None:
    """Starts the deployment of a workspace, with its storage, key vault and monitoring."""
    workspace = _sdk().entities.Workspace(name=setup.workspace, location=setup.location, tags=dict(tags))
    with _translated(arm):
        _client(arm, setup).workspaces.begin_create(workspace)


def begin_compute(arm: Arm, setup: Setup, file: Path, name: str, tags: Mapping[str, str]) -> None:
    """Asks for the compute cluster that `file` describes, under `name`."""
    compute = _loaded(lambda: _sdk().load_compute(file, params_override=[{"name": name}]), file.name)
    compute.tags = {**(compute.tags or {}), **tags}
    with _translated(arm):
        _client(arm, setup).compute.begin_create_or_update(compute)


def _sdk() -> Any:
    """Imports azure-ai-ml, and keeps it off the console."""
    warnings.filterwarnings("ignore", module=r"azure\.ai\.ml|marshmallow")
    import azure.ai.ml.entities

    # Its loggers have handlers of their own, and tell of each experimental class and each upload.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("azure.ai.ml"):
            logging.getLogger(name).disabled = True
    # It also prints a colour code and empty lines after each upload, whatever `show_progress` says.
    if uploader := sys.modules.get("azure.ai.ml._artifacts._blob_storage_helper"):
        vars(uploader)["print"] = lambda *_, **__: None
    return azure.ai.ml


def _guarded_transport() -> Any:
    """Returns a transport on which a cancel waits for the call that creates a job. It still cuts an upload short."""
    from azure.core.pipeline import transport

    class Guarded(transport.RequestsTransport):  # type: ignore[misc]
        def send(self, request: Any, **options: Any) -> Any:
            send = partial(super().send, request, **options)
            makes_job = request.method == "PUT" and urlsplit(request.url).path.split("/")[-2] == "jobs"
            return creating(send) if makes_job else send()

    return Guarded()


def _client(arm: Arm, setup: Setup, **options: Any) -> Any:
    endpoint = arm.endpoint
    host = urlsplit(endpoint).netloc
    cloud: dict[str, Any] = {"cloud": _CLOUDS.get(host, host)}
    if host not in _CLOUDS:
        # Left to itself, the SDK would fall back on the public cloud.
        services = ("azure_portal", "resource_manager", "active_directory", "aml_resource_id")
        addresses = dict.fromkeys((*services, "registry_discovery_endpoint"), f"{endpoint}/")
        cloud["cloud_metadata"] = addresses | {"storage_endpoint": host.removeprefix("management.")}
    place = (setup.subscription, setup.resource_group, setup.workspace)
    return _sdk().MLClient(arm.credential, *place, show_progress=False, enable_telemetry=False, **cloud, **options)


@contextmanager
def _cloud_variable_reset() -> Iterator[None]:
    """Gives the block a known cloud in the environment, and then puts back what was there.

    A client leaves its cloud's name there, and the SDK looks a name that it does not know up online.
    """
    before = os.environ.get(_CURRENT_CLOUD)
    os.environ[_CURRENT_CLOUD] = "AzureCloud"
    try:
        yield
    finally:
        os.environ.pop(_CURRENT_CLOUD, None)
        if before:
            os.environ[_CURRENT_CLOUD] = before


@contextmanager
def _translated(arm: Arm) -> Iterator[None]:
    from azure.ai.ml.exceptions import MlException
    from azure.core.exceptions import AzureError
    from marshmallow import ValidationError

    try:
        with _cloud_variable_reset(), arm.translated():
            try:
                yield
            except MlException as error:
                # It wraps what the service and the network say, which decides whether to try again.
                cause = next((each for each in _chain(error) if not isinstance(each, MlException)), None)
                if isinstance(cause, AzureError):
                    raise cause from None
                raise
    except (AzureError, ValidationError) as error:
        raise InfrastructureError(Reason.PROVIDER, f"Azure ML: {_explained(error)[0]}") from error


def _loaded(read: Callable[[], Any], file: str) -> Any:
    try:
        with _cloud_variable_reset():
            return read()
    except ImportError:
        raise
    except Exception as error:  # a value of the wrong type ends in errors of any kind
        message, key = _explained(error)
        raise BadInput(Problem(f"Azure ML refuses this: {message}", Place(file, key=key))) from error


def _explained(error: BaseException) -> tuple[str, str]:
    """Returns what is wrong, and with which key. The SDK's text runs to pages; its innermost table of fields helps."""
    messages = [getattr(each, "messages", None) for each in _chain(error)]
    tables = [each for each in messages if isinstance(each, dict)]
    errors = _field_errors(tables[-1], ()) if tables else []
    if errors:
        key = errors[0][0]
        reasons = dict.fromkeys(message for path, message in errors if path == key)
        return " Or: ".join(list(reasons)[:3]), ".".join(key)
    *_, innermost = _chain(error)
    return " ".join(_COLOURS.sub("", str(innermost)).split())[:600], ""


def _field_errors(table: Any, path: tuple[str, ...]) -> _FieldErrors:
    """Flattens marshmallow's nested table of errors."""
    if isinstance(table, Mapping):
        found = []
        for key, inner in table.items():
            is_nameless = key in (None, "_schema", "value")
            found += _field_errors(inner, path if is_nameless else (*path, str(key)))
        return found
    if not isinstance(table, list):
        return [(path, " ".join(str(table).split()))]

    # A list holds what each form that the value may take has against it. The nearest form comes first.
    def distance(errors: _FieldErrors) -> tuple[bool, int, bool]:
        return all(key == path for key, _ in errors), len(errors), any("Missing" in why for _, why in errors)

    forms = [_field_errors(inner, path) for inner in table]
    return [each for errors in sorted(forms, key=distance) for each in errors]


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
