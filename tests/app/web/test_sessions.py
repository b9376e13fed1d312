import re
import time

import pytest
from itsdangerous import TimestampSigner
from sqlalchemy import select

from passlens.app.store.schema_upgrade import open_store
from passlens.app.store.tables import StoreProperty
from passlens.app.web.middleware import sessions
from passlens.app.web.middleware.sessions import COOKIE, COOKIE_SECONDS, SessionStore
from tests.app.serving import run_server

TOKEN = "a-token-for-tests"


def sign_in(server):
    cookie = server.post("/sign-in", data={"token": TOKEN}).cookies[COOKIE]
    server.cookies.clear()
    return {"Cookie": f"{COOKIE}={cookie}"}


def get_status(server, headers):
    return server.get("/api/runs", headers=headers).status_code


def test_sign_out_applies_to_other_server_and_after_restart(tmp_path, postgres):
    arguments = tmp_path / "data", "--database", postgres.create_database()
    with run_server(*arguments, PASSLENS_TOKEN=TOKEN) as second:
        with run_server(*arguments, PASSLENS_TOKEN=TOKEN) as first:
            signed_out, signed_in = sign_in(first), sign_in(first)
            assert get_status(second, signed_out) == 200
            first.post("/sign-out", headers=signed_out)
            assert get_status(first, signed_out) == get_status(second, signed_out) == 401
        with run_server(*arguments, PASSLENS_TOKEN=TOKEN) as restarted:
            assert (get_status(restarted, signed_out), get_status(restarted, signed_in)) == (401, 200)
            for cookie in (TOKEN, "", "a.b.c", "9" + signed_in["Cookie"].partition("=")[2]):
                assert get_status(restarted, {"Cookie": f"{COOKIE}={cookie}"}) == 401
            restarted.post("/sign-in", data={"token": TOKEN}, headers=signed_in)
            assert get_status(restarted, signed_in) == 401


def test_cookie_is_valid_only_with_its_token_and_until_expiry(tmp_path, database, monkeypatch):
    store = open_store(tmp_path, database)
    session_store = SessionStore(store.database, TOKEN)
    cookie = session_store.create_session()
    assert session_store.has_session(cookie)
    assert TOKEN not in cookie
    assert not SessionStore(store.database, "another").has_session(cookie)
    monkeypatch.setattr(TimestampSigner, "get_timestamp", lambda _: int(time.time()) + COOKIE_SECONDS + 1)
    assert not session_store.has_session(cookie)


def test_sign_in_deletes_only_expired_sessions(tmp_path, database, monkeypatch):
    store = open_store(tmp_path, database)
    session_store = SessionStore(store.database, TOKEN)
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "COOKIE_SECONDS", -1)
        session_store.create_session()
    cookies = [session_store.create_session() for _ in range(2)]
    assert all(map(session_store.has_session, cookies))
    with store.database.transaction() as transaction:
        names = transaction.scalars(select(StoreProperty.name)).all()
    assert "installation" in names
    assert sum(name.startswith("session:") for name in names) == 2


@pytest.mark.parametrize("path", ["/", "/queue", "/docs", "/sign-in", "/api/runs", "/api/runs/0", "/static/missing"])
def test_pages_and_api_responses_are_not_stored(server, path):
    assert server.get(path).headers["cache-control"] == "no-store"


def test_versioned_scripts_are_cached(server):
    script = re.search(r'src="(/assets/[^"]+)"', server.get("/").text)[1]
    assert "immutable" in server.get(script).headers["cache-control"]
    assert server.get("/static/css/base.css").headers["cache-control"] == "private, no-cache"
