"""The access policy: any loopback client, or any client with the token."""

import hmac
import ipaddress
import re
from typing import NamedTuple

from fastapi import Request

from passlens.compiler.api import InputError

_URL = re.compile(r"(https?://[\w.:\[\]\-]+)((?:/[\w.~\-]+)*)/?", re.ASCII | re.IGNORECASE)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _are_equal(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode(errors="replace"))


class AccessPolicy(NamedTuple):
    token: str | None
    """If None, only requests addressed to loopback are served."""
    origin: str = ""
    """The reverse proxy's public scheme and host."""
    root: str = ""
    """The proxy's path prefix."""

    @classmethod
    def from_url(cls, url: str | None, token: str | None) -> AccessPolicy:
        """Return the policy for `token` and the public `url`. Raise InputError if `url` is malformed."""
        if not url:
            return cls(token)
        match = _URL.fullmatch(url)
        if not match:
            raise InputError(f"--url must look like https://tools.example.com/passlens, not '{url}'")
        origin = match[1].lower()
        return cls(token, origin.removesuffix(":443" if origin.startswith("https") else ":80"), match[2])

    def is_valid_token(self, token: str) -> bool:
        """Return whether `token` equals the server's token, compared in constant time."""
        return self.token is not None and _are_equal(token, self.token)

    def is_authorized(self, request: Request) -> bool:
        """Return whether `request` needs no session: the server has no token, or the request carries it."""
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return self.token is None or (scheme.lower() == "bearer" and self.is_valid_token(token))
