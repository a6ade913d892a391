"""Whom a connection trusts, as pip decides, and what it shows of the user."""

import os
import ssl
import sys
import warnings
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import requests
import truststore
from requests.adapters import HTTPAdapter
from urllib3.exceptions import InsecureRequestWarning

from regraft_compat.errors import Unavailable
from regraft_compat.sources.credentials import Consent
from regraft_compat.sources.settings import Settings


def session(settings: Settings, consent: Consent) -> requests.Session:
    made, adapter = requests.Session(), _Adapter(settings, consent)
    made.mount("http://", adapter)
    made.mount("https://", adapter)
    return made


class _Adapter(HTTPAdapter):
    def __init__(self, settings: Settings, consent: Consent) -> None:
        super().__init__()
        self._settings, self._consent, self._unverified = settings, consent, HTTPAdapter()
        self._contexts = cache(self._context)
        self._trusted = {host.rpartition("://")[2].rstrip("/").lower() for host in settings.trusted_hosts}

    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        """Called for each hop of a redirect, so trust in one host does not pass to the next."""
        parts = urlsplit(str(request.url))
        request.headers.pop("Authorization", None)  # requests gives .netrc's default to any host
        if login := self._consent.login(str(request.url), self._settings):
            request.prepare_auth((login[0].encode(), login[1].encode()))
        if self._trusted & {parts.hostname, f"{parts.hostname}:{parts.port or 443}"}:
            warnings.simplefilter("ignore", InsecureRequestWarning)
            options |= {"verify": False, "cert": self._client_certificate(request) or None}
            return self._unverified.send(request, *arguments, **options)
        options["verify"] = True  # or requests would put a bundle from the variables in the context's place
        return super().send(request, *arguments, **options)

    def _client_certificate(self, request: requests.PreparedRequest) -> str:
        return self._settings.client_certificate * self._consent.identifies(str(request.url), self._settings)

    def build_connection_pool_key_attributes(self, request: Any, *arguments: Any, **options: Any) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, *arguments, **options)
        if host["scheme"] == "https":
            pool["ssl_context"] = self._contexts(self._client_certificate(request))
        return host, pool

    def cert_verify(self, *arguments: Any, **options: Any) -> None:
        """The context holds the certificates; requests would load its own again for each connection."""

    def _context(self, client_certificate: str) -> ssl.SSLContext:
        context, system = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.get_default_verify_paths()
        paths = [*self._settings.certificates, system.cafile or requests.utils.DEFAULT_CA_BUNDLE_PATH]
        # On Linux truststore reads the system's bundle itself.
        loaded = {system.cafile} if sys.platform == "linux" else set()
        try:
            for path in dict.fromkeys(each for each in paths if each not in loaded):
                context.load_verify_locations(**{"capath" if os.path.isdir(path) else "cafile": path})
            if path := client_certificate:
                context.load_cert_chain(path)
        except OSError as error:
            raise Unavailable(f"cannot load the certificates in {path}: {error.strerror}") from None
        return context
