import pytest

from passlens.compiler.diff.name_scopes import parse_scope_path


@pytest.mark.parametrize(
    ("scope", "path"),
    [
        ("jit(step)/block0/mlp/dot_general", ("block0", "mlp")),
        ("jit(step)/jit(main)/transpose(jvp(block0/mlp))/add", ("transpose(jvp(block0/mlp))",)),
        ("jit(step)/transpose(jvp())/div", ()),
        ("dense/relu", ("dense",)),
        ("add", ()),
        ("", ()),
    ],
)
def test_scope_path_omits_program_and_primitive(scope, path):
    assert parse_scope_path(scope) == path
