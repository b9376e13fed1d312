import hashlib
import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from passlens.compiler.limits import Limits, use_limits

settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", max_examples=3000, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session", autouse=True)
def default_limits():
    with use_limits(Limits()):
        yield


@pytest.fixture(scope="session", autouse=True)
def session_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PASSLENS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch, request):
    """Give each test an empty cache, so that it never relies on regions that another test checked."""
    path = tmp_path_factory.getbasetemp() / "caches" / hashlib.sha256(request.node.nodeid.encode()).hexdigest()[:16]
    monkeypatch.setenv("PASSLENS_CACHE", str(path))
    return path


@pytest.fixture
def set_limits():
    """Return a function that activates `Limits(**values)` until the test ends."""
    with ExitStack() as stack:
        yield lambda **values: stack.enter_context(use_limits(Limits(**values)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With PASSLENS_REQUIRE_ALL, turn every skip except that of a GPU test into a failure."""
    report = yield
    if os.environ.get("PASSLENS_REQUIRE_ALL") and report.skipped and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"only GPU tests may skip here: {report.longrepr}"
    return report
