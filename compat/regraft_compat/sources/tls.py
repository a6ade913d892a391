"""Whom a connection trusts, as pip decides: the system, the certificates named, and trusted hosts."""

import os
import ssl
import sys
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import requests
import truststore
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InsecureRequestWarning

from regraft_compat.errors import Unavailable

if TYPE_CHECKING:
    from regraft_compat.sources.settings import Settings


def session(settings: "Settings") -> requests.Session:
    made = requests.Session()
    made.mount("https://", _Adapter(settings))
    return made


class _Adapter(HTTPAdapter):
    def __init__(self, settings: "Settings") -> None:
        super().__init__()
        self._settings, self._unverified = settings, HTTPAdapter()
        self._trusted = {host.rpartition("://")[2].rstrip("/").lower() for host in settings.trusted_hosts}

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        """Called for each hop of a redirect, so trust in one host does not pass to the next."""
        parts = urlsplit(str(request.url))
        if self._trusted & {parts.hostname, f"{parts.hostname}:{parts.port or 443}"}:
            warnings.simplefilter("ignore", InsecureRequestWarning)
            options |= {"verify": False, "cert": self._settings.client_certificate or None}
            return self._unverified.send(request, *arguments, **options)
        options["verify"] = True  # or requests would put a bundle from the variables in the context's place
        return super().send(request, *arguments, **options)

    def build_connection_pool_key_attributes(self, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(*arguments, **options)
        return host, {**pool, "ssl_context": self._context}

    def cert_verify(self, *arguments: Any, **options: Any) -> None:
        """The context holds the certificates; requests would load its own again for each connection."""

    @cached_property
    def _context(self) -> ssl.SSLContext:
        context, system = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.get_default_verify_paths()
        paths = [*self._settings.certificates, system.cafile or requests.utils.DEFAULT_CA_BUNDLE_PATH]
        # On Linux truststore reads the system's bundle itself.
        loaded = {system.cafile} if sys.platform == "linux" else set()
        try:
            for path in dict.fromkeys(each for each in paths if each not in loaded):
                context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
            if path := self._settings.client_certificate:
                context.load_cert_chain(path)
        except OSError as error:
            raise Unavailable(f"cannot load the certificates in {path}: {error.strerror}") from None
        return context
