"""A real package index on loopback, which can be told to misbehave."""

import hashlib
import io
import json
import re
import ssl
import tarfile
import textwrap
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def as_bytes(content):
    return content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()


def metadata(name, version, requires, python=""):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {line}" for line in requires] + [f"Requires-Python: {python}"] * bool(python)
    return "".join(f"{line}\n" for line in lines)


def wheel(name, version, files, requires=(), python=""):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for path, content in files.items():
            archive.writestr(path, as_bytes(content))
        folder = f"{name}-{version}.dist-info"
        archive.writestr(f"{folder}/METADATA", metadata(name, version, requires, python))
        archive.writestr(f"{folder}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(
            f"{folder}/RECORD", "".join(f"{path},,\n" for path in [*archive.namelist(), f"{folder}/RECORD"])
        )
    return stream.getvalue()


def sdist(name, version, files):
    stream = io.BytesIO()
    entries = {f"src/{path}": content for path, content in files.items()} | {
        "PKG-INFO": metadata(name, version, ())
    }
    with tarfile.open(fileobj=stream, mode="w:gz", compresslevel=1) as archive:
        for path, content in entries.items():
            entry = tarfile.TarInfo(f"{name}-{version}/{path}")
            entry.size = len(as_bytes(content))
            archive.addfile(entry, io.BytesIO(as_bytes(content)))
    return stream.getvalue()


class IndexServer(ThreadingHTTPServer):
    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}/simple"
        self.listings, self.archives = {}, {}
        self.html_only, self.ranges, self.authorization, self.delay = False, True, None, 0
        self.fault = lambda handler: False  # true if it has answered the request itself
        self.requests, self.sent, self.in_flight, self.most_in_flight = [], 0, 0, 0
        self.lock, self.closing = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(
        self, name, version, files, requires=(), source_only=False, day="2025-01-01", python="", **listed
    ):
        filename = f"{name}-{version}" + (".tar.gz" if source_only else "-py3-none-any.whl")
        content = (
            sdist(name, version, files) if source_only else wheel(name, version, files, requires, python)
        )
        self.archives[filename] = content
        entry = {"filename": filename, "url": f"../../files/{filename}", "size": len(content)}
        entry |= {
            "hashes": {"sha256": hashlib.sha256(content).hexdigest()},
            "upload-time": f"{day}T12:00:00Z",
        }
        self.listings.setdefault(name, []).insert(0, entry | listed)
        return filename

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.reply(405)

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append(self.path)
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        self.name = self.path.rstrip("/").rpartition("/")[2]
        self.is_archive = self.name in server.archives
        if server.authorization not in (None, self.headers["Authorization"]):
            self.reply(401)
        elif server.fault(self):
            pass
        elif self.is_archive:
            self.send_archive(server.archives[self.name])
        elif self.name in server.listings:
            self.send_page(server.listings[self.name])
        else:
            self.reply(404)

    def send_archive(self, content):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if not (asked and self.server.ranges):
            return self.reply(200, content)
        part = content[int(asked[1]) : int(asked[2]) + 1]
        return self.reply(206, part, {"Content-Range": f"bytes {asked[1]}-{asked[2]}/{len(content)}"})

    def send_page(self, files):
        if self.server.html_only:
            links = (
                f'<a href="{f["url"]}#sha256={f["hashes"]["sha256"]}"'
                f"{' data-yanked' * ('yanked' in f)}>{f['filename']}</a>"
                for f in files
            )
            return self.reply(200, "".join(links).encode(), {"Content-Type": "text/html"})
        page = {"meta": {"api-version": "1.1"}, "name": self.name, "files": files, "versions": []}
        return self.reply(
            200, json.dumps(page).encode(), {"Content-Type": "application/vnd.pypi.simple.v1+json"}
        )

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.server.sent += len(body)
        self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass
