import pytest

from passlens.compiler.analysis.fingerprint import Fingerprinter
from passlens.compiler.asm import parse_module
from passlens.compiler.diff.trace_alignment import align_traces
from tests.dumps import build_dump_hlo


def build_steps(text):
    """Parse `text` as `pass:digest` items. A `!` in the digest marks a divergence."""
    steps = (word.split(":") for word in text.split())
    return [
        {"pass": name, "pipeline": None, "digest": state, "error": 0, "check": "diverges" if "!" in state else "agrees"}
        for name, state in steps
    ]


def test_no_op_and_renamed_passes_are_not_differences():
    alignment = align_traces(
        build_steps("input:0 algsimp:1 cse:1 dce:2"), build_steps("input:0 verify:0 simplify:1 dce:2")
    )
    assert [row[:2] for row in alignment.rows] == [(0, 0), (None, 1), (1, 2), (2, None), (3, 3)]
    assert (alignment.first_difference, alignment.first_result_difference) == (None, None)


@pytest.mark.parametrize(
    "other, first_difference, first_result_difference, expected_reason",
    [
        ("input:0 cse:1 fusion:7 dce:8!", 2, 3, "first differ at fusion, which leaves a different module in each."),
        ("input:0 cse:1 dce:8", 2, None, "first differ at fusion, which changes the module only in the first."),
        ("input:0 fold:5 cse:1 fusion:2 dce:3", 1, None, "only in the second, but they end with the same."),
        ("input:9 cse:9 fusion:7 dce:8", 0, None, "different modules. Their passes first differ at cse"),
    ],
)
def test_alignment_reports_first_difference(other, first_difference, first_result_difference, expected_reason):
    alignment = align_traces(build_steps("input:0 cse:1 fusion:2 dce:3"), build_steps(other))
    assert (alignment.first_difference, alignment.first_result_difference) == (
        first_difference,
        first_result_difference,
    )
    assert expected_reason in alignment.reason


def test_digest_ignores_only_names_locations_and_order():
    def compute_digest(*lines):
        return Fingerprinter().compute_digest(parse_module(build_dump_hlo(*lines)))

    plain = compute_digest("a = T sine(x)", "b = T cosine(x)", "c = T divide(a, b)")
    assert plain == compute_digest("q = T cosine(x)", 'p = T sine(x), metadata={op_name="p"}', "r = T divide(p, q)")
    assert plain != compute_digest("a = T sine(x)", "b = T cosine(x)", "c = T divide(b, a)")
    assert plain != compute_digest("a = T sine(x)", "b = T cosine(x)", "dead = T sine(x)", "c = T divide(a, b)")
    assert compute_digest("c = f32[] constant(1)") != compute_digest("c = f32[] constant(2)")
