"""Tests the CPU image's system packages without a Docker engine: `python -m scripts.check_image [MIRROR]`, as root.

In a minimal debootstrap root, the server must refuse to start without the packages, and draw a graph with them. The
image's version of Python must be on the PATH in a self-contained directory, as uv and conda install it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.app.dockerfile import SYSTEM_PACKAGES, copy_context, read_commands, read_stage
from tests.app.serving import DENSE, Server, stop_process

IMAGE = dict(read_stage("cpu"))
PYTHON_VERSION, _, DEBIAN_SUITE = IMAGE["FROM"].removeprefix("python:").split("-")
SYSTEM_PATH = "/usr/sbin:/usr/bin"


def install_passlens(root: Path) -> None:
    """Run the build stage with the host's pip settings, and relocate its result and its Python into `root`."""
    query = [f"python{PYTHON_VERSION}", "-c", "import sys; print(sys.base_prefix)"]
    prefix = Path(subprocess.check_output(query, text=True).strip())
    shutil.copytree(prefix, root / prefix.relative_to("/"), symlinks=True)
    copy_context(root / "source")
    for command in read_commands("cpu-build"):
        relocated = re.sub(r"/source|/opt/passlens", lambda path: f"{root}{path[0]}", command)
        subprocess.run(re.sub(r"^python", f"{prefix}/bin/python3", relocated), shell=True, check=True)
    shutil.rmtree(root / "source")
    entry_point = root / "opt/passlens/bin/passlens"
    entry_point.write_text(entry_point.read_text().replace(str(root), ""))


def build_command(root: Path, *arguments: str, user: str = "0") -> list[str]:
    """Return a command that runs `arguments` in `root` as `user`, with the image's environment and a private /proc."""
    variables = [*IMAGE["ENV"].replace("$PATH", SYSTEM_PATH).split(), f"SYSTEM_PACKAGES={SYSTEM_PACKAGES}"]
    chroot = ["unshare", f"--mount-proc={root}/proc", "chroot", f"--userspec={user}:{user}", str(root)]
    return [*chroot, "env", "--ignore-environment", "DEBIAN_FRONTEND=noninteractive", *variables, *arguments]


def check_libraries(root: Path) -> None:
    """Check that the system alone resolves what pygraphviz links, since this Python may bundle some libraries."""
    output = subprocess.check_output(build_command(root, "sh", "-c", "ldd $(find /opt/passlens -name '_graphviz*.so')"))
    assert b"libX11" in output and b"not found" not in output, output


def check_graph(serve_command: list[str]) -> None:
    """Start `serve_command`, trace a module, and check that its graph is laid out with no error."""
    with subprocess.Popen(serve_command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with Server(process) as server:
                report = server.trace_file(DENSE)
                assert report["verdict"] == "agrees", report["reason"]
                path = f"/api/runs/{report['id']}/steps/0/graph"
                graph = server.read(path)
                assert graph["nodes"] and graph["width"] > 0, graph
                assert "<svg" in server.get(f"{path}.svg").text
        finally:
            stop_process(process)
        # The server logs JSON. The wheel's Fontconfig warns of an element in Debian's newer sample configuration.
        errors = [line for line in process.stderr if not line.startswith("{") and "reset-dirs" not in line]
        assert not errors, errors
    print(f"With the packages, the server drew a graph of {len(graph['nodes'])} nodes.")


def main() -> None:
    with TemporaryDirectory() as directory:
        os.chmod(root := Path(directory), 0o755)
        subprocess.run(["debootstrap", "--variant=minbase", DEBIAN_SUITE, root, *sys.argv[1:]], check=True)
        install_passlens(root)
        serve_command = build_command(root, *json.loads(IMAGE["ENTRYPOINT"]), "serve", "--port=0", user=IMAGE["USER"])
        failed_start = subprocess.run(serve_command, capture_output=True, text=True, timeout=120)
        assert failed_start.returncode == 2 and failed_start.stderr.endswith(f"install {SYSTEM_PACKAGES}\n"), (
            failed_start.stderr
        )
        assert "Traceback" not in failed_start.stderr, failed_start.stderr
        for command in read_commands("cpu"):
            subprocess.run(build_command(root, "sh", "-c", command), check=True)
        print(f"Without the packages, the server printed:\n{failed_start.stderr}")
        check_libraries(root)
        check_graph(serve_command)


if __name__ == "__main__":
    main()
