from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_preserves_values


def format_tensor_type(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


@st.composite
def draw_slice_module(draw):
    """Draw a module with a reshape next to a slice, and whether the reshape changes only unit dimensions."""
    groups = draw(st.lists(st.lists(st.sampled_from([1, 1, 2, 3]), min_size=1, max_size=3), min_size=1, max_size=2))
    expanded, collapsed, indices = [], [], []
    for group in groups:
        indices.append(list(range(len(expanded), len(expanded) + len(group))))
        expanded += group
        collapsed.append(1)
        for size in group:
            collapsed[-1] *= size
    offsets, strides = ([draw(st.integers(minimum, 2)) for _ in expanded] for minimum in (0, 1))
    full = format_tensor_type(offset + size * stride for offset, size, stride in zip(offsets, expanded, strides))
    a, b, lists = format_tensor_type(collapsed), format_tensor_type(expanded), f"{offsets} {expanded} {strides}"
    expand = f"tensor.expand_shape %short {indices} output_shape {expanded} : {a} into {b}"
    collapse = f"tensor.collapse_shape %long {indices} : {b} into {a}"
    is_unit_only = all(sum(size > 1 for size in group) <= 1 for group in groups)
    parallel = f"""scf.forall (%i) in (1) shared_outs(%out = %whole) -> ({full}) {{
        scf.forall.in_parallel {{ tensor.parallel_insert_slice %new into %out{lists} : {b} into {full} }}
    }}"""
    bodies = [
        (f"%new = {expand}\n%y = tensor.insert_slice %new into %whole{lists} : {b} into {full}", full),
        (f"%new = {expand}\n%y = {parallel}", full),
        (f"%part = tensor.extract_slice %whole{lists} : {full} to {b}\n%y = {collapse.replace('%long', '%part')}", a),
    ]
    if is_unit_only:
        extract = f"tensor.extract_slice %whole{lists} : {full} to {a}"
        bodies += [
            (f"%new = {collapse}\n%y = tensor.insert_slice %new into %whole{lists} : {a} into {full}", full),
            (f"%part = {extract}\n%y = {expand.replace('%short', '%part')}", b),
        ]
    body, result = draw(st.sampled_from(bodies))
    signature = f"(%short: {a}, %long: {b}, %whole: {full}) -> {result}"
    return f"func.func @main{signature} {{\n{body}\nreturn %y : {result}\n}}", is_unit_only


@given(draw_slice_module())
def test_only_unit_dimension_reshapes_are_folded(case):
    module, is_unit_only = case
    folded = assert_preserves_values(module, "fold-reassociative-reshapes", exactly=True)
    assert any(op.kind.endswith("_shape") for op in folded.iter_ops()) != is_unit_only
