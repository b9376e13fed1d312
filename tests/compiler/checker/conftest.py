from tests.strict_device import platform  # noqa: F401
