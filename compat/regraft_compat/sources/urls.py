"""URLs as they may be shown and compared."""

import re
from pathlib import Path
from urllib.parse import urlsplit


def without_credentials(text: str) -> str:
    """Also a password with a bare slash, which shows by a colon that no port follows."""
    return re.sub(r"(?<=://)(?:[^/\s]*@|[\w.%+-]*:(?!\d+(?:[/\s]|$))[^\s@]*@)", "", text)


def printable(url: str) -> str:
    return without_credentials(url).partition("?")[0]


def origin(url: str) -> tuple[str, str, int | None]:
    """The scheme, host and port. The host is empty unless every reader of the URL would find the same."""
    try:
        parts, plain = urlsplit(url), urlsplit(without_credentials(url))
        is_clear = parts.hostname == plain.hostname and "\\" not in parts.netloc
        scheme = parts.scheme.removeprefix("git+")
        return scheme, (parts.hostname or "") * is_clear, parts.port or {"http": 80, "https": 443}.get(scheme)
    except ValueError:
        return "", "", None


def local_path(url: str) -> Path:
    from urllib.request import url2pathname

    return Path(url2pathname(urlsplit(url).path))
