import io
import re
import tarfile
import zipfile

import psutil
import pytest

from tests.app.serving import DENSE, run_server

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("data"), PASSLENS_MAX_UPLOAD="1MB", PASSLENS_TOKEN=TOKEN) as server:
        yield server


def test_without_a_token_only_loopback_names_are_served(server):
    assert server.get("/api/runs").status_code == 200
    assert server.get("/api/runs", headers={"Host": "elsewhere.example"}).status_code == 403


def test_cross_origin_request_is_rejected(server):
    assert server.get("/api/runs", headers={"Origin": server.address}).status_code == 200
    assert server.get("/api/runs", headers={"Origin": "https://elsewhere.example"}).status_code == 403


def test_pages_have_a_content_security_policy(server):
    assert "default-src 'self'" in server.get("/").headers["content-security-policy"]


def test_only_the_health_check_needs_no_token(token_server):
    assert token_server.get("/healthz").status_code == 200
    assert token_server.get("/api/runs").status_code == 401
    assert token_server.get("/api/runs", headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert token_server.get("/api/runs", headers=BEARER).status_code == 200


def test_sign_in_redirects_to_requested_page(token_server):
    assert token_server.get("/docs", headers={"Accept": "text/html"}).headers["location"] == "/sign-in?next=%2Fdocs"
    assert token_server.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert token_server.post("/sign-in", data={"token": TOKEN, "next": "/docs"}).headers["location"] == "/docs"
    assert (
        token_server.post("/sign-in", data={"token": TOKEN, "next": "//elsewhere.example"}).headers["location"] == "/"
    )
    assert token_server.get("/api/runs").status_code == 200
    token_server.cookies.clear()


def test_upload_over_size_limit_is_rejected(token_server):
    response = token_server.post("/api/runs", files={"file": DENSE + " " * (1 << 20)}, headers=BEARER)
    assert response.status_code == 413
    assert "1 MB" in response.json()["error"]["message"]


def test_chunked_body_over_size_limit_is_rejected(token_server):
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    headers = {**BEARER, "Content-Type": "multipart/form-data; boundary=x"}
    response = token_server.post("/api/runs", content=iter([start, b" " * 1_010_000]), headers=headers)
    assert response.status_code == 413
    assert "PASSLENS_MAX_UPLOAD" in response.json()["error"]["message"]


def test_every_route_needs_the_token(token_server):
    for path, methods in token_server.get("/openapi.json", headers=BEARER).json()["paths"].items():
        for method in methods if path != "/healthz" else ():
            assert token_server.request(method, re.sub(r"\{\w+\}", "0", path)).status_code == 401, path
    for path in ("/", "/queue", "/docs", "/openapi.json", "/runs/0", "/static/js/queue.js"):
        assert token_server.get(path).status_code == 401, path


def test_the_sign_in_page_loads_nothing_that_needs_the_token(token_server):
    for url in re.findall(r'(?:<link[^>]* href|src)="([^"#]+)"', token_server.get("/sign-in").text):
        assert token_server.get(url).status_code == 200, url


@pytest.mark.parametrize("exposure", [("--host", "0.0.0.0"), ("--url", "https://tools.example")])
def test_exposed_server_generates_token(tmp_path, exposure):
    with run_server(tmp_path / "data", *exposure) as server:
        token = next(line for line in server.process.stdout if line.startswith("Token")).split()[1]
        assert server.get("/api/runs").status_code == 401
        assert server.get("/api/runs", headers={"Authorization": f"Bearer {token}"}).status_code == 200
    assert (tmp_path / "data").stat().st_mode & 0o077 == 0


def test_server_listens_only_on_loopback_by_default(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_upload_file_names_are_not_used_as_paths(server, tmp_path):
    (private := tmp_path / "private.hlo").write_text(DENSE.replace("HloModule ", "HloModule private_"))
    target = tmp_path / "written.hlo"
    traversal_path = "../" * 12 + str(target)
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for name, kind in (("soft.hlo", tarfile.SYMTYPE), ("hard.hlo", tarfile.LNKTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(private)
            archive.addfile(link)
        member = tarfile.TarInfo(traversal_path)
        member.size = len(DENSE.encode())
        archive.addfile(member, io.BytesIO(DENSE.encode()))
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr(traversal_path, DENSE)
    uploads = [(tar.getvalue(), "a.tar"), (zipped.getvalue(), "a.zip"), (DENSE, traversal_path), (DENSE, str(target))]
    for content, name in (*uploads, ("", str(private)), (str(private), "path.txt")):
        response = server.upload_file(content, name, passes="cse")
        assert response.status_code in (202, 400)
        for run in response.json().get("runs", ()):
            assert not server.wait_for_run(f"/api/runs/{run['id']}")["module"].startswith("private")
    assert not target.exists()
    for path in ("/static/%2e%2e/__init__.py", "/api/examples/..%2Fcatalogue.py", "/api/runs/..%2F/export"):
        assert server.get(path).status_code == 404
