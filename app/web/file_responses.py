"""Response classes for file downloads."""

from fastapi import Response


class Download(Response):
    media_type = "application/octet-stream"
