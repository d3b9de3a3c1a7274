"""Finds and downloads a project's files wherever this machine's pip or uv is set to look for packages."""

from __future__ import annotations

import configparser
import contextlib
import html
import os
import re
import sys
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

_DEFAULT_INDEX = "https://pypi.org/simple"
_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 2, 5
_LINK = re.compile(r"""href=["']([^"'#]+)""")


class Unavailable(Exception):
    """A place does not give what was asked for. The message names no login."""


@dataclass
class PackageSources:
    """The `indexes`, and the pages or folders of `links`, that packages come from."""

    indexes: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    certificates: str | None = None
    trusted_hosts: list[str] = field(default_factory=list)

    @classmethod
    def configured(cls) -> PackageSources:
        """Reads the variables and files of pip and uv. The public index counts only if neither names another."""
        pip, uv = _pip_settings(), _uv_settings()

        def words(*names: str) -> list[str]:
            found = [word for each in (pip, uv) for name in names for word in each.get(name, "").split()]
            return list(dict.fromkeys(re.sub(r"^[\w-]+=", "", word) for word in found))  # uv's NAME=URL

        indexes = (words("index-url", "default-index") or [_DEFAULT_INDEX]) + words("extra-index-url", "index")
        if any(word.lower() in ("1", "true", "yes", "on") for word in words("no-index", "offline")):
            indexes = []
        links = pip.get("find-links", "").split() + uv.get("find-links", "").replace(",", " ").split()
        certificates = pip.get("cert") or os.environ.get("SSL_CERT_FILE")
        return cls(indexes, list(dict.fromkeys(links)), certificates, words("trusted-host", "insecure-host"))

    def places(self, project: str) -> list[str]:
        """Returns the pages and folders that may list the project's files, with this machine's own first."""
        return sorted([*self.links, *(f"{index.rstrip('/')}/{project}/" for index in self.indexes)], key=_is_remote)


class Downloader:
    """Reads from the sources, from any thread. Its methods raise Unavailable."""

    def __init__(self, sources: PackageSources) -> None:
        self._sources, self._of_thread = sources, threading.local()

    def files(self, place: str, prefix: str) -> dict[str, str]:
        """Returns {name: address} of the files that a page or a folder lists, and whose names have this prefix."""
        if not _is_remote(place):
            path = _path_of(place)
            if not path.is_file() and not (path := path / "index.html").exists():
                return {each.name: str(each) for each in path.parent.glob(f"{prefix}*")}
            place = path.absolute().as_uri()
        page, content = self._get(place)
        links = (html.unescape(link) for link in _LINK.findall(content.decode(errors="replace")) if prefix in link)
        return {unquote(link.partition("?")[0].rpartition("/")[2]): urljoin(page, link) for link in links}

    def read(self, address: str) -> bytes:
        return self._get(address)[1]

    def _get(self, address: str) -> tuple[str, bytes]:
        """Returns the address that answered, and the content."""
        if not _is_remote(address):
            try:
                return address, _path_of(address).read_bytes()
            except OSError as error:
                raise Unavailable(f"{shown(address)} cannot be read: {error.strerror}") from error
        # Imported late, since most runs fetch nothing.
        import requests

        if not hasattr(self._of_thread, "session"):
            self._of_thread.session = requests.Session()
        host = shown(address)
        is_trusted = {host, host.rpartition(":")[0]} & {*self._sources.trusted_hosts}
        if is_trusted:
            warnings.filterwarnings("ignore", f"Unverified HTTPS request .* '{re.escape(host.partition(':')[0])}'")
        try:
            reply = self._of_thread.session.get(
                address,
                auth=self._login_for(host),
                headers={"Accept": "text/html, */*;q=0.1"},
                timeout=(_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE),
                verify=False if is_trusted else self._sources.certificates or True,
            )
        except requests.exceptions.SSLError as error:
            raise Unavailable(f"the certificate of {host} is not trusted") from error
        except (OSError, ValueError) as error:
            raise Unavailable(f"{host} cannot be reached") from error
        if not reply.ok:
            raise Unavailable(f"{host} answers with status {reply.status_code}")
        return reply.url, reply.content

    def _login_for(self, host: str) -> tuple[str, str] | None:
        """Returns the login that a source's address has for this very host."""
        for source in filter(_is_remote, [*self._sources.indexes, *self._sources.links]):
            if shown(source) == host and (parts := urlsplit(source)).username:
                return unquote(parts.username), unquote(parts.password or "")
        return None


def shown(address: str) -> str:
    """Returns a folder's path, or an address's host. The rest of an address may hold a token."""
    if not _is_remote(address):
        return str(_path_of(address))
    return re.split("[/?]", address.partition("//")[2])[0].rpartition("@")[2]


def _is_remote(address: str) -> bool:
    return address.startswith(("http://", "https://"))


def _path_of(address: str) -> Path:
    return Path(unquote(urlsplit(address).path) if address.startswith("file:") else os.path.expanduser(address))


def _settings_folders() -> list[Path]:
    """Returns the folders that hold pip's and uv's own, with the one that wins last."""
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return [*map(Path, shared), Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))]


def _pip_settings() -> dict[str, str]:
    homes = (Path(os.path.expanduser(each)) for each in ("~/.pip", "~/Library/Application Support/pip"))
    *shared, own = (folder / "pip" for folder in _settings_folders())
    files = [folder / "pip.conf" for folder in (*shared, Path("/etc"), *homes, own, Path(sys.prefix))]
    named = os.environ.get("PIP_CONFIG_FILE", "")
    parser = configparser.RawConfigParser(strict=False)
    for file in [] if named == os.devnull else [*files, Path(named)]:
        with contextlib.suppress(configparser.Error, ValueError):
            parser.read(file)
    sections = (parser[name] for name in ("global", "install") if parser.has_section(name))
    return {key.replace("_", "-"): value for each in sections for key, value in each.items()} | _variables("PIP_")


def _uv_settings() -> dict[str, str]:
    import tomli

    files = [folder / "uv" / "uv.toml" for folder in (Path("/etc"), *_settings_folders())]
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    settings: dict[str, str] = {}
    for file in [] if os.environ.get("UV_NO_CONFIG") else files:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            table: dict[str, Any] = tomli.loads(file.read_text(encoding="utf-8"))
            indexes = [each for each in table.pop("index", []) if not each.get("explicit")]
            table["default-index"] = [each["url"] for each in indexes if each.get("default")]
            table["index"] = [each["url"] for each in indexes if not each.get("default")]
            for key, value in (table | table.get("pip", {})).items():
                if value:
                    settings[key] = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return settings | _variables("UV_")


def _variables(prefix: str) -> dict[str, str]:
    given = ((name, value) for name, value in os.environ.items() if name.startswith(prefix) and value)
    return {name.removeprefix(prefix).lower().replace("_", "-"): value for name, value in given}
