// PIPELINE: TRANSFORM(fuse),canonicalize,cse,eliminate-empty-tensors,BUFFERIZE,canonicalize,drop-equivalent-buffer-results,convert-linalg-to-loops,expand-strided-metadata,lower-affine,scf-forall-to-parallel,convert-scf-to-cf
// PIPELINE: TRANSFORM(pad),canonicalize,scf-for-loop-peeling,fold-tensor-subset-ops,loop-invariant-subset-hoisting,BUFFERIZE,func.func(buffer-loop-hoisting),convert-linalg-to-loops,fold-memref-alias-ops,scf-for-loop-specialization,lower-affine,int-range-optimizations,canonicalize
// PIPELINE: TRANSFORM(pack),canonicalize,TRANSFORM(lower_pack),canonicalize,linalg-fold-unit-extent-dims,BUFFERIZE,convert-linalg-to-affine-loops,fold-memref-alias-ops,expand-strided-metadata
// PIPELINE: TRANSFORM(split),canonicalize,BUFFERIZE,convert-linalg-to-loops
// PIPELINE: TRANSFORM(blocks),canonicalize,BUFFERIZE,canonicalize,cse,canonicalize,TRANSFORM(to_gpu),gpu-kernel-outlining,convert-linalg-to-loops,canonicalize,expand-strided-metadata,lower-affine,convert-scf-to-cf
// PIPELINE: BUFFERIZE,TRANSFORM(promote),canonicalize,convert-linalg-to-loops
module attributes {transform.with_named_sequence} {
  func.func @layer(%a: tensor<12x10xf32>, %b: tensor<10x8xf32>, %c: tensor<12x8xf32>) -> tensor<12x8xf32> {
    %p = linalg.matmul ins(%a, %b : tensor<12x10xf32>, tensor<10x8xf32>) outs(%c : tensor<12x8xf32>) -> tensor<12x8xf32>
    %e = tensor.empty() : tensor<12x8xf32>
    %y = linalg.exp ins(%p : tensor<12x8xf32>) outs(%e : tensor<12x8xf32>) -> tensor<12x8xf32>
    return %y : tensor<12x8xf32>
  }
  transform.named_sequence @fuse(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %exp = transform.structured.match ops{["linalg.exp"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loop = transform.structured.tile_using_forall %exp tile_sizes [5, 4] : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %fused, %same = transform.structured.fuse_into_containing_op %mm into %loop : (!transform.any_op, !transform.any_op) -> (!transform.any_op, !transform.any_op)
    %inner, %k = transform.structured.tile_using_for %fused tile_sizes [0, 0, 3] : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.loop.unroll %k {factor = 2} : !transform.any_op
    transform.yield
  }
  transform.named_sequence @pad(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loops:3 = transform.structured.tile_using_for %mm tile_sizes [5, 3, 4] : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    %padded, %pad, %copy = transform.structured.pad %tiled {padding_values = [0.0 : f32, 0.0 : f32, 0.0 : f32], padding_dimensions = [0, 1, 2]} : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
    transform.yield
  }
  transform.named_sequence @pack(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %packed = transform.structured.pack %mm packed_sizes = [5, 4, 3] : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
  transform.named_sequence @lower_pack(%root: !transform.any_op {transform.readonly}) {
    %packs = transform.structured.match ops{["linalg.pack"]} in %root : (!transform.any_op) -> !transform.op<"linalg.pack">
    %p:3 = transform.structured.lower_pack %packs : (!transform.op<"linalg.pack">) -> (!transform.op<"tensor.pad">, !transform.op<"tensor.expand_shape">, !transform.op<"linalg.transpose">)
    %unpacks = transform.structured.match ops{["linalg.unpack"]} in %root : (!transform.any_op) -> !transform.op<"linalg.unpack">
    %u:4 = transform.structured.lower_unpack %unpacks : (!transform.op<"linalg.unpack">) -> (!transform.op<"tensor.empty">, !transform.op<"linalg.transpose">, !transform.op<"tensor.collapse_shape">, !transform.op<"tensor.extract_slice">)
    transform.yield
  }
  transform.named_sequence @split(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %parts:4 = transform.structured.split_reduction %mm {split_factor = 5, insert_split_dimension = 2} : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op, !transform.any_op)
    transform.yield
  }
  transform.named_sequence @blocks(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %tile, %blocks = transform.structured.tile_using_forall %mm tile_sizes [4, 4] (mapping = [#gpu.block<y>, #gpu.block<x>]) : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    %own, %threads = transform.structured.tile_using_forall %tile tile_sizes [2, 2] (mapping = [#gpu.thread<y>, #gpu.thread<x>]) : (!transform.any_op) -> (!transform.any_op, !transform.any_op)
    transform.yield
  }
  transform.named_sequence @to_gpu(%root: !transform.any_op {transform.readonly}) {
    %f = transform.structured.match ops{["func.func"]} in %root : (!transform.any_op) -> !transform.any_op
    %launch = transform.gpu.map_forall_to_blocks %f generate_gpu_launch : (!transform.any_op) -> !transform.any_op
    %mapped = transform.gpu.map_nested_forall_to_threads %launch block_dims = [2, 3, 1] : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
  transform.named_sequence @promote(%root: !transform.any_op {transform.readonly}) {
    %mm = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
    %tiled, %loops:2 = transform.structured.tile_using_for %mm tile_sizes [4, 0, 5] : (!transform.any_op) -> (!transform.any_op, !transform.any_op, !transform.any_op)
    %promoted = transform.structured.promote %tiled {operands_to_promote = [0, 1]} : (!transform.any_op) -> !transform.any_op
    transform.yield
  }
}
