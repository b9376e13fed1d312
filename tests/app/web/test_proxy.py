"""The nginx configurations and the CI job in the deployment page, run as printed."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from tests.app.serving import DENSE, EXAMPLES, SOURCE, find_free_port, run_server, stop_process, wait_until

MANUAL = (SOURCE.parent / "docs" / "deployment.md").read_text()
TLS, SIGN_ON = re.findall(r"```nginx\n(.*?)```", MANUAL, re.DOTALL)
[CI_JOB] = re.findall(r"```bash\n(.*?)```", MANUAL, re.DOTALL)
TOKEN = "a-token-for-tests"
ACCEPT_HTML = {"Accept": "text/html"}


def require_executable(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"{name} is not installed")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("site"), find_free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    files = "-keyout tools.key -out tools.crt"
    subprocess.run(
        [require_executable("openssl"), *request.split(), *files.split()],
        cwd=directory,
        check=True,
        capture_output=True,
    )
    origin = f"https://127.0.0.1:{port}"
    with run_server(directory / "data", "--url", f"{origin}/passlens", PASSLENS_TOKEN=TOKEN) as server:
        yield SimpleNamespace(directory=directory, port=port, origin=origin, server=server)


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def run_nginx(site, block, sign_on_port=0):
    """Run nginx with the server configuration `block`, and yield a client that trusts its certificate."""
    substitutions = {"443": f"127.0.0.1:{site.port}", "8765": site.server.base_url.port, "4180": sign_on_port}
    substitutions |= {"/etc/ssl": site.directory, "TOKEN": TOKEN}
    block = re.sub("|".join(substitutions), lambda match: str(substitutions[match[0]]), block)
    temp_paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (site.directory / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {temp_paths} {block} }}"
    )
    process = subprocess.Popen([require_executable("nginx"), "-p", site.directory, "-c", "nginx.conf", "-e", "stderr"])
    try:
        wait_until(lambda: is_listening(site.port) or process.poll() is not None)
        ssl_context = ssl.create_default_context(cafile=site.directory / "tools.crt")
        with httpx.Client(base_url=site.origin, verify=ssl_context, trust_env=False, timeout=180) as client:
            yield client
    finally:
        stop_process(process)


def test_a_browser_signs_in_over_tls_and_stays_under_the_prefix(site):
    with run_nginx(site, TLS) as client:
        assert client.get("/passlens/healthz").is_success
        assert (
            client.get("/passlens/queue", headers=ACCEPT_HTML).headers["location"] == "/passlens/sign-in?next=%2Fqueue"
        )
        origin_header = {"Origin": site.origin}
        response = client.post("/passlens/sign-in", data={"token": TOKEN, "next": "/queue"}, headers=origin_header)
        assert response.headers["location"] == "/passlens/queue"
        assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/passlens"} <= {*response.headers["set-cookie"].split("; ")}
        run = client.post("/passlens/api/runs", files={"file": DENSE}, headers=origin_header).json()["runs"][0]["id"]
        for page in ("", "queue", "docs", "sign-in", f"runs/{run}"):
            for url in set(re.findall(r'(?:href|src)="([^"#]+)"', client.get(f"/passlens/{page}").text)):
                assert url.startswith("/passlens/"), page
                assert client.get(url).is_success, url
        assert client.delete(f"/passlens/api/runs/{run}", headers={"Origin": "https://a.example"}).status_code == 403
        client.post("/passlens/sign-out", headers=origin_header)
        assert client.get("/passlens/api/runs").status_code == 401


class SignOnService(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(202 if self.headers["Cookie"] == "session=good" else 401)
        self.end_headers()


def test_single_sign_on_follows_authorization_service(site):
    block = re.sub(r"location .*", lambda _: SIGN_ON, TLS)
    with HTTPServer(("127.0.0.1", 0), SignOnService) as service, run_nginx(site, block, service.server_port) as client:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        assert client.get("/passlens/queue").headers["location"].endswith("/oauth2/start?rd=/passlens/queue")
        assert client.get("/passlens/queue", headers={"Cookie": "session=good"}).status_code == 200
        assert client.get("/passlens-ci/api/runs").status_code == 401
        assert client.get("/passlens-ci/api/runs", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
        service.shutdown()


@pytest.mark.parametrize(
    ("content", "code", "expected_output"),
    [
        ((EXAMPLES / "00-miscompile.tar.xz").read_bytes(), 1, ": diverges."),
        (DENSE.encode(), 0, ": agrees."),
        (b"HloModule broken\nENTRY {", 2, '"line": 2'),
    ],
    ids=["diverges", "agrees", "rejected"],
)
def test_ci_job_exit_code_matches_verdict(site, tmp_path, content, code, expected_output):
    for name in ("curl", "jq"):
        require_executable(name)
    (tmp_path / "dump.tar.xz").write_bytes(content)
    settings = {"PATH": os.environ["PATH"], "PASSLENS_URL": site.server.address, "PASSLENS_TOKEN": TOKEN}
    job = subprocess.run(
        ["bash", "-c", CI_JOB], cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=180
    )
    assert (job.returncode, expected_output in job.stdout) == (code, True), job
