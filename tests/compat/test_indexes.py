"""The package that is judged is the one that pip or uv would install."""

import base64
import contextlib
import os
import random
import subprocess

import pytest

from compat.index_server import IndexServer, wheel

NEEDS = "[project]\nname = 'app'\ndependencies = ['lib']\n"
LIB = {"lib/__init__.py": "kept = 1"}
LARGE = LIB | {"lib/weights.bin": random.Random(0).randbytes(5 << 20)}


@pytest.fixture(autouse=True)
def _machine(project, index, monkeypatch):
    """Its index has lib 1.0."""
    for name in [
        name for name in os.environ if name.startswith(("PIP_", "UV_", "SSL_")) or "CA_BUNDLE" in name
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.folder))
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"main={index.url}")
    index.publish("lib", "1.0", LIB)
    project.write({"regraft.toml": "packages.lib = {}", "code.py": "from lib import kept"})
    del project.options[2:]


@pytest.fixture
def fork():
    with contextlib.closing(IndexServer()) as server:
        server.publish("lib", "7.0", LIB)
        yield server


def releases(project, *options):
    outcome = project.run("scan", "code.py", *options)
    return " ".join(outcome.json["releases"]["lib"]) if outcome.status == 0 else outcome.stdout


UV_INDEX = NEEDS + "[[tool.uv.index]]\nname = 'my-fork'\nurl = 'URL'\n"
POETRY_SOURCE = "[[tool.poetry.source]]\nname = 'my-fork'\nurl = 'URL'\n"
NAMED = {
    "index-url": ("requirements.txt", "--index-url URL\nlib", "7.0"),
    "extra-index-url": ("requirements.txt", "--extra-index-url=URL\nlib", "1.0 7.0"),
    "find-links": ("requirements.txt", "--no-index\n-f URL/lib/\nlib", "7.0"),
    "another file": ("requirements-gpu.txt", "-i URL\nlib", "1.0 7.0"),
    "uv's strategy": (
        "uv.toml",
        "index-strategy = 'unsafe-best-match'\nextra-index-url = ['URL']",
        "1.0 7.0",
    ),
    "uv": ("pyproject.toml", UV_INDEX, "7.0"),
    "uv's default": ("pyproject.toml", UV_INDEX + "default = true", "7.0"),
    "uv's explicit": ("pyproject.toml", UV_INDEX + "explicit = true", "1.0"),
    "uv's source": (
        "pyproject.toml",
        UV_INDEX + "explicit = true\n[tool.uv.sources]\nlib.index = 'my-fork'",
        "7.0",
    ),
    "uv.toml": ("uv.toml", "extra-index-url = ['URL']", "7.0"),
    "Poetry": ("pyproject.toml", POETRY_SOURCE, "7.0"),
    "Poetry's source": (
        "pyproject.toml",
        POETRY_SOURCE + "priority = 'explicit'\n[tool.poetry.dependencies]\nlib.source = 'my-fork'",
        "7.0",
    ),
}


@pytest.mark.parametrize("case", NAMED)
def test_the_index_that_the_project_names(project, fork, case):
    file, text, expected = NAMED[case]
    project.write({file: text.replace("URL", fork.url)})
    assert releases(project) == releases(project, "--offline") == expected


def test_a_preferred_index_gives_way_only_if_it_lacks_the_package(project, index, fork):
    project.write({"pyproject.toml": UV_INDEX.replace("URL", fork.url)})
    for status in (403, 500):
        fork.fault = lambda handler, status=status: handler.reply(status)
        assert f"HTTP {status}" in releases(project)
    fork.fault = lambda handler: handler.reply(404)
    assert releases(project) == "1.0"
    assert "replaces the index" in project.run("scan", "code.py", "--index-url", index.url).stderr


@pytest.mark.parametrize(("text", "prefix"), [(UV_INDEX, "UV_INDEX"), (POETRY_SOURCE, "POETRY_HTTP_BASIC")])
def test_named_credentials_go_to_their_own_index(project, index, fork, monkeypatch, text, prefix):
    fork.authorization = "Basic " + base64.b64encode("me:pä@ss".encode()).decode()
    project.write({"pyproject.toml": text.replace("URL", fork.url)})
    assert "HTTP 401" in releases(project)
    monkeypatch.setenv(f"{prefix}_MY_FORK_USERNAME", "me")
    monkeypatch.setenv(f"{prefix}_MY_FORK_PASSWORD", "pä@ss")
    assert releases(project) == "7.0"
    fork.listings.clear()
    index.fault = lambda handler: handler.headers["Authorization"] and handler.reply(400)
    assert releases(project, "--cache-dir", "fresh") == "1.0"


def test_no_index_asks_only_the_folder_and_sees_a_wheel_that_is_built_again(project, index, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert "no-index is set" in releases(project)
    monkeypatch.setenv("PIP_FIND_LINKS", "wheels")
    project.write({"wheels/lib-3.0+cpu-py3-none-any.whl": wheel("lib", "3.0+cpu", LARGE)})
    project.write({"wheels/lib_more-4.0-py3-none-any.whl": wheel("lib_more", "4.0", LIB)})
    assert releases(project) == "3.0+cpu"
    project.write({"wheels/lib-3.0+cpu-py3-none-any.whl": wheel("lib", "3.0+cpu", {"lib/__init__.py": ""})})
    assert project.run("scan", "code.py").status == 1
    assert not index.requests


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "own.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=local"
    words = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path.write_bytes(subprocess.run(["openssl", *words], check=True, capture_output=True).stdout)
    return path


@pytest.mark.parametrize(
    ("name", "value", "answer"),
    [
        ("PIP_CERT", "FILE", "7.0"),
        ("SSL_CERT_FILE", "FILE", "7.0"),
        ("REQUESTS_CA_BUNDLE", "FILE", "7.0"),
        ("PIP_CONFIG_FILE", "pip.conf", "7.0"),
        ("PIP_TRUSTED_HOST", "127.0.0.1", "7.0"),
        ("UV_INSECURE_HOST", "https://127.0.0.1:PORT", "7.0"),
        ("PIP_TRUSTED_HOST", "127.0.0.1:1", "name its certificate in PIP_CERT"),
        ("PIP_CERT", "code.py", "cannot load the certificates in code.py"),
    ],
)
def test_certificates_and_trusted_hosts(project, certificate, monkeypatch, name, value, answer):
    with contextlib.closing(IndexServer(certificate)) as server:
        server.publish("lib", "7.0", LIB)
        project.write({"pip.conf": f"[global]\ncert = {certificate}\nindex-url = {server.url}"})
        monkeypatch.setenv(
            name, value.replace("FILE", str(certificate)).replace("PORT", str(server.server_port))
        )
        found = releases(project, "--index-url", server.url)
        assert found == answer if answer == "7.0" else answer in found


@pytest.mark.parametrize("name", ["sha384", "sha3_256", "blake2b", "sha1", "MD5"])
def test_any_hash_is_checked(project, index, name):
    index.publish("lib", "2.0", LIB, hashes={name: "0" * 64, "unheard-of": "0"})
    assert f"its {name.lower()} hash is not" in releases(project)


@pytest.mark.parametrize("status", [403, 416, 501])
def test_a_server_that_refuses_ranges_sends_the_whole_wheel(project, index, status):
    index.publish("lib", "2.0", LARGE)
    index.fault = lambda handler: handler.headers["Range"] and handler.reply(status)
    assert releases(project) == "1.0 2.0"


def test_a_remote_page_cannot_point_at_local_files(project, index):
    project.write({"lib-2.0-py3-none-any.whl": wheel("lib", "2.0", LIB)})
    index.publish("lib", "2.0", LIB, url=(project.folder / "lib-2.0-py3-none-any.whl").as_uri())
    assert releases(project) == "1.0"


def test_pips_proxy_is_used(project, index, fork, monkeypatch):
    monkeypatch.setenv("PIP_PROXY", fork.url.removesuffix("/simple"))
    assert releases(project) == "7.0" and not index.requests


@pytest.mark.parametrize(
    ("files", "variable", "named"),
    [
        ({}, "PIP_CONSTRAINT", "PIP_CONSTRAINT"),
        ({}, "UV_PRERELEASE", "UV_PRERELEASE"),
        ({"uv.toml": "no-build = true"}, "OTHER", "no-build in "),
        ({"requirements.txt": "--only-binary=:all:\nlib"}, "OTHER", "--only-binary in "),
    ],
)
def test_a_setting_that_is_not_obeyed_is_named(project, monkeypatch, files, variable, named):
    project.write(files)
    monkeypatch.setenv(variable, "1")
    for command in ("scan .", "check", "cap lib"):
        assert named in str(project.run(*command.split()).json["not_checked"])
