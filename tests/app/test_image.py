"""The Dockerfile and the Compose file, as far as they can be run without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.app.dockerfile import ROOT, SYSTEM_PACKAGES, copy_context, read_commands, read_stage
from tests.app.serving import DENSE, SOURCE, Server, find_free_port, get_startup_error, stop_process


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    (empty_env_file := tmp_path_factory.mktemp("compose") / ".env").touch()
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and not subprocess.run([*command, "version"], capture_output=True).returncode:
            options = ["--env-file", empty_env_file, "--profile", "gpu", "config"]
            resolved = subprocess.check_output([*command, *options], cwd=ROOT, env={"PATH": os.environ["PATH"]})
            return yaml.safe_load(resolved)["services"]
    pytest.skip("Docker Compose is not installed")


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_image_has_user_volume_and_health_check(target):
    image = dict(read_stage(target))
    assert int(image["USER"]) > 0
    assert any(f"PASSLENS_DATA={image['VOLUME']}" in text for word, text in read_stage(target) if word == "ENV")
    assert "/healthz" in image["HEALTHCHECK"]
    build = dict(read_stage(image["COPY"].split()[0].removeprefix("--from=")))
    assert ("cuda" in build["RUN"]) == (target == "cuda")
    assert build["FROM"] == image["FROM"]


def test_cuda_image_repeats_the_setup_of_the_cpu_image():
    assert read_stage("cuda")[1:-2] == read_stage("cpu")[1:-1]


def test_missing_system_library_is_explained_with_the_packages_of_the_image(tmp_path):
    """The extension module is a real one, linked to a library that is then deleted."""
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    (package := tmp_path / "pygraphviz").mkdir()
    (package / "__init__.py").write_text("from . import _graphviz")
    link = ["g++", "-shared", "-Wl,--no-as-needed", "-xc++", os.devnull, f"-L{tmp_path}", "-o"]
    subprocess.run([*link, library := tmp_path / "libabsent.so"], check=True)
    subprocess.run([*link, package / "_graphviz.so", "-labsent"], check=True)
    library.unlink()
    message = get_startup_error("serve", "--data", tmp_path / "data", PYTHONPATH=f"{tmp_path}{os.pathsep}{SOURCE}")
    assert message.startswith("error: cannot load Graphviz")
    assert "libabsent.so" in message
    assert message.endswith(f"apt-get install {SYSTEM_PACKAGES}\n")


def test_compose_reserves_gpus_only_in_profile_and_publishes_on_loopback(services):
    assert [name for name, service in services.items() if "profiles" in service] == ["gpu-worker"]
    assert services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert [name for name, service in services.items() if service.get("network_mode") != "none"] == ["web"]
    assert "127.0.0.1" in str(services["web"]["ports"])
    assert all(read_stage(service["build"]["target"]) for service in services.values() if "build" in service)


def test_database_volume_is_mounted_where_the_image_detects_an_older_cluster(services):
    """The image refuses to start beside an older cluster only under its default PGDATA."""
    database = services["database"]
    assert re.search(r"/var/lib/postgresql[:']", str(database["volumes"]))
    assert "PGDATA" not in database["environment"]


@pytest.mark.slow
def test_image_and_compose_commands_trace_module(services, postgres, tmp_path):
    source, port, image = tmp_path / "source", find_free_port(), dict(read_stage("cpu"))
    copy_context(source)

    def localize_paths(text):
        text = re.sub(r"/source|/opt/passlens|/data", lambda path: f"{tmp_path}{path[0]}", text)
        return text.replace("8765", str(port)).replace("$PATH", os.environ["PATH"])

    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for command in read_commands("cpu-build"):
        # Compiling every installed module would take most of the test's time.
        subprocess.run(
            localize_paths(command), shell=True, check=True, cwd=tmp_path, env=inherited | {"PIP_COMPILE": "0"}
        )
    shutil.rmtree(source)
    settings = dict(pair.split("=") for pair in localize_paths(image["ENV"]).split())
    database = postgres.create_database()

    with ExitStack() as stack:

        def start_service(name):
            command = json.loads(image["ENTRYPOINT"]) + (
                services[name].get("command") or json.loads(localize_paths(image["CMD"]))
            )
            assert "PASSLENS_DATABASE" in services[name]["environment"]
            environment = settings | {"PASSLENS_DATABASE": database, "PASSLENS_TOKEN": "token"}
            process = stack.enter_context(
                subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(stop_process, process)
            return process

        start_service("worker")
        server = stack.enter_context(Server(start_service("web")))
        subprocess.run(json.loads(localize_paths(image["HEALTHCHECK"].partition("CMD")[2])), env=settings, check=True)
        server.headers["Authorization"] = "Bearer token"
        report = server.trace_file(DENSE)
        assert report["verdict"] == "agrees", report["reason"]
        for path in ("/", "/queue", "/static/js/queue.js", f"/api/runs/{report['id']}/steps/1/graph"):
            assert server.get(path).status_code == 200
