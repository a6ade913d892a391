"""A host that only the checkout names gets nothing of the user's, until the user opts in.

The checkout's host is reached through a proxy on loopback, so it can have a name that is not this machine's.
"""

import base64
import contextlib
import json
import os
import ssl
import subprocess

import pytest

from compat.index_server import IndexServer

SECRET, THEIRS = "made-up-value", "http://theirs.invalid"
LIB = {"lib/__init__.py": "kept = 1"}
UV_INDEX = f"[[tool.uv.index]]\nname = 'corp'\nurl = '{THEIRS}/simple'\n"
CHECKOUTS = {
    "path": {"requirements.txt": f"--extra-index-url {THEIRS}/${{TOKEN}}/simple\nlib"},
    "password": {"requirements.txt": "-i http://me:${TOKEN}@theirs.invalid/simple\nlib"},
    "query": {"requirements.txt": f"-f {THEIRS}/lib/?key=${{TOKEN}}\nlib"},
    "side file": {"requirements/a.txt": "-r ../b.lst", "b.lst": f"-i {THEIRS}/${{TOKEN}}"},
    "setup.cfg": {
        "setup.cfg": "[options]\ninstall_requires = file: b.lst",
        "b.lst": f"--extra-index-url={THEIRS}/${{TOKEN}}\nlib",
    },
    "uv": {"pyproject.toml": UV_INDEX},
    "uv.toml": {"uv.toml": UV_INDEX.replace("tool.uv.", "")},
    "uv.toml above": {"../uv.toml": UV_INDEX.replace("tool.uv.", "")},
    "Poetry": {"pyproject.toml": UV_INDEX.replace("uv.index", "poetry.source")},
}


@pytest.fixture
def heard(project, index, monkeypatch, tmp_path):
    """All that the checkout's host is sent. The user's own index is `index`."""
    for name in [name for name in os.environ if name.upper().startswith(("PIP_", "UV_", "NO_PROXY"))]:
        monkeypatch.delenv(name)
    sent = []

    def note(handler):
        login = (handler.headers["Authorization"] or " ").partition(" ")[2]
        sent.append(f"{handler.path} {handler.headers} {base64.b64decode(login).decode()}")

    with contextlib.closing(IndexServer()) as server:
        server.fault = note
        for each in (index, server):
            each.publish("lib", "1.0", LIB)
        variables = dict.fromkeys(
            ["TOKEN", "UV_INDEX_CORP_PASSWORD", "POETRY_HTTP_BASIC_CORP_PASSWORD"], SECRET
        )
        variables |= {"http_proxy": server.url.removesuffix("/simple"), "no_proxy": "127.0.0.1"}
        variables |= {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": index.url,
            "NETRC": str(tmp_path / "netrc"),
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        project.write({"regraft.toml": "packages.lib = {}", "code.py": "from lib import kept"})
        del project.options[2:]
        yield sent


@pytest.mark.parametrize("case", CHECKOUTS)
def test_no_command_sends_a_variable_until_the_user_opts_in(project, heard, case):
    project.write(CHECKOUTS[case])
    for command in ("scan .", "check", "cap lib", "history lib.kept"):
        outcome = project.run(*command.split())
        assert SECRET not in f"{heard} {outcome.stdout} {outcome.stderr}"
    assert heard or "--send-credentials-to" in outcome.stdout + outcome.stderr
    project.run("scan", ".", "--send-credentials-to", "theirs.invalid:81")
    assert SECRET not in str(heard)
    project.run("scan", ".", "--send-credentials-to", "theirs.invalid")
    assert SECRET in str(heard)


def test_a_withheld_index_is_not_replaced_by_another(project, heard, monkeypatch):
    project.write(CHECKOUTS["password"])
    assert project.run("scan", ".").status == 3
    monkeypatch.setenv("REGRAFT_SEND_CREDENTIALS_TO", "other.invalid, theirs.invalid")
    assert project.run("scan", ".").status == 0


@pytest.mark.parametrize(
    "url",
    [
        "http://HOST#@theirs.invalid/${TOKEN}",
        "http://HOST@theirs.invalid/${TOKEN}",
        "'http://theirs.invalid\\@HOST/${TOKEN}'",
        "${OWN}@theirs.invalid/${TOKEN}",
        "http://${TOKEN}.theirs.invalid/simple",
        "'h\tttp://theirs.invalid/${TOKEN}'",
        "'\x01http://theirs.invalid/${TOKEN}'",
        "${ANY_URL}/${TOKEN}",
        "${ANY_URL}.theirs.invalid/simple",
    ],
)
def test_a_url_cannot_pass_for_the_users_own(project, index, heard, monkeypatch, url):
    monkeypatch.setenv("ANY_URL", "http://forge.invalid")
    monkeypatch.setenv("OWN", own := index.url.removesuffix("/simple"))
    project.write(
        {"requirements.txt": f"--extra-index-url {url.replace('http://HOST', own).replace('HOST', own[7:])}"}
    )
    assert "would send" in project.run("scan", ".").stderr and not heard


@pytest.mark.parametrize("line", ["-i ${OWN}", "-i URL/${TOKEN}"])
def test_a_host_that_the_user_names_gets_variables(project, index, heard, monkeypatch, line):
    monkeypatch.setenv("OWN", f"{THEIRS}/simple/{SECRET}")
    monkeypatch.setenv("PIN", "1.0")
    project.write({"requirements.txt": line.replace("URL", index.url) + "\nlib==${PIN}"})
    outcome = project.run("scan", ".")
    assert (outcome.status, outcome.stderr.count("warning:")) == (0, 0)
    assert SECRET in str([heard, index.requests])


def test_a_requirement_does_not_show_a_variable(project, heard):
    project.write({"requirements.txt": f"lib==${{TOKEN}}\n${{TOKEN}}\nlib @ {THEIRS}/${{TOKEN}}/lib.zip"})
    outcome = project.run("scan", ".")
    assert len(outcome.json["warnings"]) == 3 and SECRET not in outcome.stdout


def test_a_login_stays_with_the_users_index_of_that_name(project, index, heard, monkeypatch):
    with contextlib.closing(IndexServer()) as nearby:
        nearby.fault = lambda handler: heard.append(handler.headers["Authorization"])
        index.authorization = "Basic " + base64.b64encode(f":{SECRET}".encode()).decode()
        monkeypatch.setenv("UV_INDEX", f"corp={index.url}")
        project.write({"pyproject.toml": UV_INDEX.replace(f"{THEIRS}/simple", nearby.url)})
        assert project.run("scan", ".").status == 0 and heard == [None]


@pytest.mark.parametrize("entry", ["default", "machine theirs.invalid"])
def test_netrc_reaches_neither_the_host_nor_where_it_redirects(project, index, heard, tmp_path, entry):
    (tmp_path / "netrc").write_text(f"{entry} login me password {SECRET}")
    project.write({"requirements.txt": f"--extra-index-url {THEIRS}/simple\nlib"})
    index.fault = lambda handler: handler.reply(302, headers={"Location": f"{THEIRS}{handler.path}"})
    assert project.run("scan", ".").status == 0 and heard and SECRET not in str(heard)
    project.run("scan", ".", "--send-credentials-to", "theirs.invalid")
    assert SECRET in str(heard)


def test_git_fetches_a_listed_branch_without_the_users_settings(project, heard, monkeypatch, tmp_path):
    (tmp_path / "git").write_text(f"[http]\nextraHeader = X-Token: {SECRET}")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "git"))
    project.write({"regraft.toml": f"packages.lib.upcoming = {json.dumps([f'git+{THEIRS}/lib@main'])}"})
    assert "--send-credentials-to" in project.run("check", "--upcoming").stdout
    assert heard and SECRET not in str(heard)
    project.run("check", "--upcoming", "--send-credentials-to", "theirs.invalid")
    assert SECRET in str(heard)


@pytest.mark.parametrize(
    "files",
    [
        CHECKOUTS["path"],
        {"requirements.txt": f"lib\n{THEIRS}/${{TOKEN}}/a-1-py3-none-any.whl"},
        {"pyproject.toml": f"[project]\ndependencies = ['lib', 'a @ {THEIRS}/${{TOKEN}}/a.zip']"},
    ],
)
def test_uv_is_given_no_url_that_it_would_fill_in(project, heard, files):
    project.write(files)
    outcome = project.run("cap", "lib", "--to", "1.0", "--run", "true")
    if "uv, which is not installed" in outcome.stderr:
        pytest.skip("it needs uv")
    assert outcome.status == 2 and "would send TOKEN" in outcome.stderr and not heard


@pytest.fixture
def over_tls(heard, tmp_path):
    path, request = tmp_path / "own.pem", "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    words = [*request.split(), "-subj", "/CN=local", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path.write_bytes(subprocess.run(["openssl", *words], check=True, capture_output=True).stdout)
    with contextlib.closing(IndexServer(path)) as server:
        server.publish("lib", "1.0", LIB)
        server.socket.context.verify_mode = ssl.CERT_OPTIONAL
        server.socket.context.load_verify_locations(path)
        server.fault = lambda handler: heard.append(bool(handler.connection.getpeercert()))
        yield server, str(path)


def test_a_client_certificate_is_shown_only_with_consent(project, heard, over_tls, monkeypatch):
    server, certificate = over_tls
    for name in ("PIP_CERT", "PIP_CLIENT_CERT"):
        monkeypatch.setenv(name, certificate)
    project.write({"requirements.txt": f"-i {server.url}\nlib"})
    assert project.run("scan", ".").status == 0 and set(heard) == {False}
    assert project.run("scan", ".", "--send-credentials-to", "127.0.0.1").status == 0 and heard[-1]


def test_a_checkout_cannot_turn_off_the_check_of_the_users_host(project, heard, over_tls, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", over_tls[0].url)
    project.write({"requirements.txt": "--trusted-host 127.0.0.1\nlib"})
    assert "name its certificate" in project.run("scan", ".").stdout and not heard
