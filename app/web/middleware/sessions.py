"""Browser sessions. Each is a database row, so that signing out persists across restarts and server processes."""

import secrets
from datetime import timedelta
from hashlib import sha256

from itsdangerous import BadData, TimestampSigner
from sqlalchemy import delete

from passlens.app.store.database import Database
from passlens.app.store.tables import StoreProperty, get_utc_now

COOKIE = "passlens"
COOKIE_SECONDS = 30 * 24 * 3600
_KEY_PREFIX = "session:"


class SessionStore:
    """Issues cookies that hold a session id signed with `token`, so that a new token invalidates them all.

    A cookie never holds the token itself, since browsers send it to every port of the host.
    """

    def __init__(self, database: Database, token: str) -> None:
        self._database = database
        self._signer = TimestampSigner(token, salt="session", key_derivation="hmac", digest_method=sha256)

    def create_session(self) -> str:
        """Store a new session, delete the expired ones, and return the new session's cookie."""
        session_id, expiry = secrets.token_urlsafe(24), get_utc_now() + timedelta(seconds=COOKIE_SECONDS)
        with self._database.transaction() as transaction:
            transaction.execute(
                delete(StoreProperty).where(
                    StoreProperty.name.startswith(_KEY_PREFIX), StoreProperty.value < get_utc_now().isoformat()
                )
            )
            transaction.add(StoreProperty(name=_KEY_PREFIX + session_id, value=expiry.isoformat()))
        return self._signer.sign(session_id).decode()

    def _get_key(self, cookie: str) -> str | None:
        """Return the key of the row of `cookie`, or None if its signature is invalid or has expired."""
        try:
            return _KEY_PREFIX + self._signer.unsign(cookie, max_age=COOKIE_SECONDS).decode()
        except BadData:
            return None

    def has_session(self, cookie: str) -> bool:
        """Return whether `cookie` belongs to a session that has neither expired nor been deleted."""
        if (key := self._get_key(cookie)) is None:
            return False
        with self._database.transaction() as transaction:
            return transaction.get(StoreProperty, key) is not None

    def delete_session(self, cookie: str) -> None:
        """Invalidate `cookie` and every copy of it."""
        if key := self._get_key(cookie):
            with self._database.transaction() as transaction:
                transaction.execute(delete(StoreProperty).where(StoreProperty.name == key))
