"""Input over each limit, and large input below the limits, on a server whose workers may use 1 GB each."""

import io
import tarfile
import zipfile
from compression import zstd

import pytest

from tests.app.serving import DENSE, build_slow_module, get_startup_error, run_server


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("data"), PASSLENS_MAX_MEMORY="1GB") as server:
        yield server
        assert server.trace_file(DENSE, passes="cse")["verdict"] == "agrees"


def get_upload_error(server, content, **options):
    response = server.upload_file(content, **options)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def build_zstd_bomb(start, gigabytes):
    """Return `start` followed by `gigabytes` of newlines, as concatenated Zstandard frames."""
    return zstd.compress(start) + zstd.compress(b"\n" * 10**7) * (100 * gigabytes)


def build_tar_bomb():
    member = tarfile.TarInfo("module_0000.bomb.before_optimizations.txt")
    member.size = 5 * 10**9
    return build_zstd_bomb(member.tobuf(), 5) + zstd.compress(bytes(2048))


def build_zip_bomb():
    """Its directory declares the size, which is all that should be read."""
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("module.hlo", DENSE)
        archive.infolist()[0].file_size = 5 * 10**9
    return content.getvalue()


@pytest.mark.parametrize(
    "bomb", [build_tar_bomb, build_zip_bomb, lambda: build_zstd_bomb(DENSE.encode(), 5)], ids=["tar", "zip", "zstd"]
)
def test_archive_bomb_is_rejected(limited_server, bomb):
    assert "over the limit of 4 GB unpacked; PASSLENS_MAX_UNPACKED" in get_upload_error(limited_server, bomb())


def test_zip_bomb_is_rejected_as_inputs_or_export(limited_server):
    assert "4 GB unpacked" in get_upload_error(
        limited_server, DENSE, files=[("inputs", ("inputs.npz", build_zip_bomb()))]
    )
    assert "4 GB unpacked" in limited_server.post("/api/imports", files={"file": build_zip_bomb()}).text


@pytest.mark.parametrize("size", ["1000000x1000000", "20000x20000"])
def test_huge_splat_constant_is_not_allocated(limited_server, size):
    report = limited_server.trace_file(
        f"""func.func @main(%x: tensor<f32>) -> tensor<{size}xf32> {{
          %ones = stablehlo.constant dense<1.0> : tensor<{size}xf32>
          %wide = stablehlo.broadcast_in_dim %x, dims = [] : (tensor<f32>) -> tensor<{size}xf32>
          %sum = stablehlo.add %ones, %wide : tensor<{size}xf32>
          return %sum : tensor<{size}xf32>
        }}""",
        passes="optimize",
    )
    assert (report["verdict"], report["steps"][-1]["method"]) == ("agrees", "structural")
    assert "too large to execute" in report["reason"]


def build_nested_regions(depth):
    opening = '"stablehlo.case"(%i) ({\n'
    inner = [f"%r{level} = {opening}" for level in range(depth)]
    outer = [f"}}) : (tensor<i32>) -> tensor<i32>\nstablehlo.return %r{n} : tensor<i32>\n" for n in range(depth)][::-1]
    body = "".join([*inner, "stablehlo.return %i : tensor<i32>\n", *outer])
    return (
        f"func.func @main(%i: tensor<i32>) -> tensor<i32> {{\n{body.replace('stablehlo.return %r0 ', 'return %r0 ')}}}"
    )


def build_nested_calls(depth):
    calls = [
        f"f{n + 1} {{\n x{n} = f32[] parameter(0)\n ROOT y{n} = f32[] call(x{n}), to_apply=f{n}\n}}"
        for n in range(depth)
    ]
    innermost = "f0 {\n x = f32[] parameter(0)\n ROOT y = f32[] negate(x)\n}"
    return "\n".join(["HloModule calls", innermost, *calls[:-1], f"ENTRY {calls[-1]}"])


def build_nested_tuples(depth):
    return f"HloModule tuples\nENTRY main {{\n ROOT x = {'(' * depth}f32[]{')' * depth} parameter(0)\n}}"


@pytest.mark.parametrize("build_module", [build_nested_regions, build_nested_calls, build_nested_tuples])
def test_nesting_is_accepted_up_to_limit(limited_server, build_module):
    report = limited_server.trace_file(build_module(198))
    assert report["verdict"] == "agrees", report["reason"]
    limited_server.read(f"/api/runs/{report['id']}/steps/0/graph")
    for depth in (204, 20_000):
        assert "over the limit of 200 levels of nesting; PASSLENS_MAX_NESTING" in get_upload_error(
            limited_server, build_module(depth)
        )


def build_chain(length):
    kinds = ("negate", "sine")
    instructions_text = "\n".join(f"v{n + 1} = f32[4] {kinds[n % 2]}(v{n})" for n in range(length))
    return f"HloModule chain\nENTRY main {{\nv0 = f32[4] parameter(0)\n{instructions_text}\n}}"


def test_too_many_instructions_are_rejected(limited_server):
    assert "over the limit of 2,000,000 instructions; PASSLENS_MAX_INSTRUCTIONS" in get_upload_error(
        limited_server, build_chain(2_000_001)
    )


@pytest.mark.slow
def test_long_dependency_chain_is_traced_and_displayed(server):
    report = server.trace_file(build_chain(100_000))
    assert (report["verdict"], report["steps"][0]["instructions"]) == ("agrees", 100_001), report["reason"]
    for step in report["steps"]:
        for view in ("graph", "diff") if step["changed"] or not step["index"] else ():
            server.read(f"/api/runs/{report['id']}/steps/{step['index']}/{view}")


def test_infinite_loop_times_out(tmp_path):
    with run_server(tmp_path, "--workers", "1", PASSLENS_MAX_TIME="3s") as server:
        report = server.trace_file(build_slow_module().replace("constant(1)", "constant(0)"))
        assert "over the limit of 3 s of running time; PASSLENS_MAX_TIME" in report["problem"]
        assert server.trace_file(DENSE, passes="cse")["verdict"] == "agrees"


def test_search_does_not_backtrack_catastrophically(limited_server):
    report = limited_server.trace_file(build_chain(3).replace("v2", "a" * 60), passes="cse")
    assert limited_server.read(f"/api/runs/{report['id']}/steps/0/search", q="(a+)+b$")["total"] == 0


def test_malformed_limit_stops_command(tmp_path):
    message = get_startup_error("serve", "--data", tmp_path, PASSLENS_MAX_UNPACKED="lots")
    assert "PASSLENS_MAX_UNPACKED must be a positive amount such as '4 GB', not 'lots'" in message
