"""HTTP with retries, size limits and a bound on requests in flight. No credential leaves this module."""

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

import tenacity

from regraft_compat.errors import Unavailable
from regraft_compat.parallel import MAX_REQUESTS
from regraft_compat.sources.credentials import OPT_IN, Consent
from regraft_compat.sources.settings import Settings
from regraft_compat.sources.urls import local_path, printable, without_credentials

if TYPE_CHECKING:
    import requests

_FIRST_PAUSE_S = 0.2  # each further one is three times as long
_LONGEST_PAUSE_S = 60
_FAILURES_BEFORE_GIVING_UP = 8  # in a row; a dead index then costs one round of time-outs, not hundreds


@dataclass(frozen=True)
class Reply:
    status: int
    url: str
    headers: Mapping[str, str]
    body: bytes


class Refused(Unavailable):
    """The server has answered, and would answer the same again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Transient(Exception):
    """A failed attempt that is worth repeating."""

    def __init__(self, cause: str, pause_s: float = 0, attempts: int = 4) -> None:
        super().__init__(cause)
        self.pause_s, self.attempts = pause_s, attempts


class Http:
    def __init__(self, settings: Settings, consent: Consent, offline: bool, timeout_s: float) -> None:
        self.settings, self.consent = settings, consent
        self.offline, self._timeout_s = offline, timeout_s
        self._slots = threading.BoundedSemaphore(MAX_REQUESTS)
        self._thread = threading.local()
        self._failures: dict[str, list[str]] = defaultdict(list)  # by host
        self._quiet_until = 0.0

    def get(
        self,
        url: str,
        limit: int,
        headers: Mapping[str, str] | None = None,
        verify: Callable[[Reply], None] = lambda reply: None,
    ) -> Reply:
        """`verify` may raise Transient to have a damaged body fetched again."""
        if self.offline and not url.startswith("file:"):
            raise Unavailable(f"{printable(url)} is not in the cache, and --offline forbids fetching it")
        failures = self._failures[urlsplit(url).netloc]

        # urllib3's Retry ends at the headers, so it would miss a cut or damaged body.
        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(Transient),
            stop=self._is_last,
            wait=tenacity.wait_exponential(_FIRST_PAUSE_S, exp_base=3),
            reraise=True,
        )
        def fetch() -> Reply:
            if len(failures) >= _FAILURES_BEFORE_GIVING_UP:
                raise Unavailable(f"gave up on the index after repeated failures: {failures[-1]}")
            time.sleep(max(0.0, self._quiet_until - time.monotonic()))
            with self._slots:
                reply = self._attempt(url, limit, headers or {})
            verify(reply)
            failures.clear()
            return reply

        try:
            return fetch()
        except Transient as failure:
            failures.append(cause := f"cannot fetch {printable(url)}: {failure}")
            raise Unavailable(cause) from None

    def _is_last(self, state: tenacity.RetryCallState) -> bool:
        """Otherwise every thread waits for as long as the server asks."""
        failure = state.outcome and state.outcome.exception()
        assert isinstance(failure, Transient)
        if state.attempt_number >= failure.attempts or failure.pause_s > _LONGEST_PAUSE_S:
            return True
        self._quiet_until = max(self._quiet_until, time.monotonic() + failure.pause_s)
        return False

    def _attempt(self, url: str, limit: int, headers: Mapping[str, str]) -> Reply:
        if url.startswith("file:"):
            return _read_local(url, limit, headers.get("Range"))
        import requests

        from regraft_compat.sources import sessions

        if not hasattr(self._thread, "session"):
            self._thread.session = sessions.session(self.settings, self.consent)
        proxies = dict.fromkeys(("http", "https") if self.settings.proxy else (), self.settings.proxy)
        try:
            with self._thread.session.get(
                url, headers=headers, proxies=proxies, stream=True, timeout=self._timeout_s
            ) as response:
                hint = "the index wants other credentials"
                hint += "" if self.consent.identifies(url, self.settings) else f"; {OPT_IN}"
                return _read_reply(response, url, limit, f" ({hint})")
        except requests.RequestException as error:
            if isinstance(error, requests.Timeout) or "timed out" in str(error):
                raise Transient(f"timed out after {self._timeout_s:g} s", attempts=2) from None
            if isinstance(error, requests.exceptions.ChunkedEncodingError):
                raise Transient("the download was cut off") from None
            hint = "; name its certificate in PIP_CERT" * ("CERTIFICATE_VERIFY_FAILED" in str(error))
            raise Transient(f"connection failed ({_root_cause(error)}){hint}") from None


def _read_reply(response: "requests.Response", url: str, limit: int, hint: str) -> Reply:
    status = response.status_code
    if status in (408, 429) or (status >= 500 and status != 501):
        asked = response.headers.get("Retry-After")
        cause = f"HTTP {status}" + (f", retry after {asked}" if asked else "")
        raise Transient(cause, _seconds(asked) if asked else 0)
    if status >= 400:
        raise Refused(f"cannot fetch {printable(url)}: HTTP {status}{hint * (status in (401, 403))}", status)
    declared = response.headers.get("Content-Length", "")
    body, size = bytearray(), int(declared) if declared.isdigit() else 0
    if size <= limit:
        for chunk in response.iter_content(1 << 18):
            body += chunk
            if (size := len(body)) > limit:
                break
    if size > limit:
        ignored = status == 200 and "Range" in response.request.headers
        cause = "the server does not support range requests, and " if ignored else ""
        raise Unavailable(f"refused {printable(url)}: {cause}its size exceeds the limit of {limit:,} bytes")
    return Reply(status, without_credentials(response.url), response.headers, bytes(body))


def _read_local(url: str, limit: int, wanted: str | None) -> Reply:
    """As a web server would answer for these files."""
    path = local_path(url)
    try:
        if path.is_dir():
            url = url.rstrip("/") + "/"
            if not (path / "index.html").is_file():
                names = (quote(name, "+!") for name in sorted(os.listdir(path)))
                return Reply(200, url, {}, "".join(f'<a href="{n}">{n}</a>' for n in names).encode())
            path /= "index.html"
        size = path.stat().st_size
        start, last = map(int, re.findall(r"\d+", wanted)) if wanted else (0, size - 1)
        if last - start >= limit:
            raise Unavailable(f"refused {url}: its size exceeds the limit of {limit:,} bytes")
        with path.open("rb") as stream:
            stream.seek(start)
            content = stream.read(last + 1 - start)
        return Reply(206 if wanted else 200, url, {"Content-Range": f"bytes {start}-{last}/{size}"}, content)
    except OSError as error:
        status = 404 if isinstance(error, FileNotFoundError) else 500
        raise Refused(f"cannot read {url}: {error.strerror}", status) from None


def _seconds(retry_after: str) -> float:
    import urllib3

    try:
        return urllib3.Retry().parse_retry_after(retry_after)
    except (urllib3.exceptions.InvalidHeader, ValueError):
        return 0


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return without_credentials(getattr(error, "strerror", None) or str(error))
