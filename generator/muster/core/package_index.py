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
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

_DEFAULT_INDEX = "https://pypi.org/simple"
_SECONDS_TO_CONNECT, _SECONDS_OF_SILENCE = 2, 5
_LINK = re.compile(r"""href=["']([^"'#]+)""")
# One of a list of addresses. A space in a password does not end it, or the first half would be shown as a host.
_WORD = re.compile(r"\S*://[^\s/@]*(?:\s+[^\s/@]+)*\s*@\S*|\S+")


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
            found = [word for each in (pip, uv) for name in names for word in _WORD.findall(each.get(name, ""))]
            return list(dict.fromkeys(map(_without_name, found)))

        indexes = (words("index-url", "default-index") or [_DEFAULT_INDEX]) + words("extra-index-url", "index")
        if any(word.lower() in ("1", "true", "yes", "on") for word in words("no-index", "offline")):
            indexes = []
        links = _WORD.findall(pip.get("find-links", ""))
        links += _WORD.findall(re.sub(r",(?![^/]*@)", " ", uv.get("find-links", "")))
        certificates = pip.get("cert") or os.environ.get("SSL_CERT_FILE")
        return cls(indexes, list(dict.fromkeys(links)), certificates, words("trusted-host", "insecure-host"))

    def places(self, project: str) -> list[str]:
        """Returns the pages and folders that may list the project's files, with this machine's own first."""
        return sorted([*self.links, *(f"{index.rstrip('/')}/{project}/" for index in self.indexes)], key=_is_remote)


class Downloader:
    """Reads from the sources, from any thread. Its methods raise Unavailable."""

    def __init__(self, sources: PackageSources) -> None:
        self._sources, self._of_thread = sources, threading.local()

    def files(self, place: str, *prefixes: str) -> dict[str, str]:
        """Returns {name: address} of the files that a page or a folder lists, and whose names have such a prefix."""
        if not _is_remote(place):
            with _reading(place):
                path = _path_of(place)
                if not path.is_file() and not (path := path / "index.html").exists():
                    return {each.name: str(each) for prefix in prefixes for each in path.parent.glob(f"{prefix}*")}
                place = path.absolute().as_uri()
        page, content = self._get(place)
        found = {}
        for link in map(html.unescape, _LINK.findall(content.decode(errors="replace"))):
            if any(prefix in link for prefix in prefixes):
                with contextlib.suppress(ValueError):  # a link that is no address
                    found[unquote(link.partition("?")[0].rpartition("/")[2])] = urljoin(page, link)
        return found

    def read(self, address: str) -> bytes:
        return self._get(address)[1]

    def _get(self, address: str) -> tuple[str, bytes]:
        """Returns the address that answered, and the content."""
        if not _is_remote(address):
            with _reading(address):
                return address, _path_of(address).read_bytes()
        # Imported late, since most runs fetch nothing.
        import requests

        if not hasattr(self._of_thread, "session"):
            self._of_thread.session = requests.Session()
        host, name = _host_of(address), shown(address)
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
            raise Unavailable(f"the certificate of {name} is not trusted") from error
        except (OSError, ValueError) as error:
            raise Unavailable(f"{name} cannot be reached") from error
        if not reply.ok:
            raise Unavailable(f"{name} answers with status {reply.status_code}")
        return reply.url, reply.content

    def _login_for(self, host: str) -> tuple[str, str] | None:
        """Returns the login that a source's address has for this very host."""
        for source in filter(_is_remote, [*self._sources.indexes, *self._sources.links]):
            if _host_of(source) == host and (login := _parts_of(source)[0].rpartition("@")[0]):
                user, _, password = login.partition(":")
                return unquote(user), unquote(password)
        return None


def shown(address: str) -> str:
    """Returns a folder's path, or an address's host. The rest may hold a token, and all before an `@` a password."""
    if "@" in address:
        if "@" in _parts_of(address)[1]:
            return "an address that has an `@` after a `/`, `?` or `#` (in a password, write %2F, %3F or %23)"
    elif "://" not in address or address.startswith("file:"):
        return unquote(address.removeprefix("file://"))
    return _host_of(address)


def _parts_of(address: str) -> tuple[str, str]:
    """Returns the login with the host, and what follows them, however malformed the address is."""
    rest = re.sub(r"^[\w+.-]+://", "", address)
    first = re.split("[/?#]", rest)[0]
    return first, rest[len(first) :]


def _host_of(address: str) -> str:
    return _parts_of(address)[0].rpartition("@")[2]


@contextlib.contextmanager
def _reading(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not a valid address"
        raise Unavailable(f"{shown(address)} cannot be read: {why}") from error


def _without_name(word: str) -> str:
    """Turns uv's NAME=URL into the URL, with the login that uv's variables have for that name."""
    if not (named := re.fullmatch(r"([\w.-]+)=(.*)", word)):
        return word
    prefix, address = "UV_INDEX_" + re.sub(r"\W", "_", named[1]).upper(), named[2]
    login = [quote(os.environ.get(f"{prefix}_{part}", ""), safe="") for part in ("USERNAME", "PASSWORD")]
    if any(login) and _is_remote(address):
        return f"{address.partition('/')[0]}//{':'.join(login)}@{_host_of(address)}{_parts_of(address)[1]}"
    return address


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
            named_urls = [(each.get("default"), f"{each.get('name', '_')}={each['url']}") for each in indexes]
            table["default-index"] = [url for is_default, url in named_urls if is_default]
            table["index"] = [url for is_default, url in named_urls if not is_default]
            for key, value in (table | table.get("pip", {})).items():
                if value:
                    settings[key] = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return settings | _variables("UV_")


def _variables(prefix: str) -> dict[str, str]:
    given = ((name, value) for name, value in os.environ.items() if name.startswith(prefix) and value)
    return {name.removeprefix(prefix).lower().replace("_", "-"): value for name, value in given}
