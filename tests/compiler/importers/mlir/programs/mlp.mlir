// PIPELINE: linalg-generalize-named-ops,linalg-fuse-elementwise-ops,inline,canonicalize,cse,BUFFERIZE,convert-linalg-to-loops,canonicalize,convert-scf-to-cf,canonicalize
// PIPELINE: func.func(canonicalize,cse),BUFFERIZE,drop-equivalent-buffer-results,buffer-results-to-out-params,func.func(convert-linalg-to-affine-loops,affine-loop-fusion,affine-scalrep,affine-loop-tile{tile-size=4},affine-loop-invariant-code-motion,affine-loop-unroll,affine-loop-normalize,canonicalize,lower-affine)
// PIPELINE: inline,BUFFERIZE,buffer-deallocation-pipeline,convert-bufferization-to-memref,func.func(convert-linalg-to-parallel-loops,scf-parallel-loop-fusion,scf-parallel-loop-tiling{parallel-loop-tile-sizes=4,4},canonicalize,gpu-map-parallel-loops,convert-parallel-loops-to-gpu),gpu-kernel-outlining,lower-affine,cse,convert-scf-to-cf
// PIPELINE: inline,BUFFERIZE,func.func(promote-buffers-to-stack,convert-linalg-to-affine-loops,affine-parallelize{parallel-reductions},lower-affine),convert-scf-to-cf
#rows = affine_map<(i, j) -> (i, j)>
#bias = affine_map<(i, j) -> (j)>
#row = affine_map<(i, j) -> (i)>
func.func private @activate(%x: tensor<6x10xf32>, %b: tensor<10xf32>) -> tensor<6x10xf32> {
  %half = arith.constant 0.3 : f32
  %three = arith.constant 3.1 : f32
  %e = tensor.empty() : tensor<6x10xf32>
  %y = linalg.generic {indexing_maps = [#rows, #bias, #rows], iterator_types = ["parallel", "parallel"]}
      ins(%x, %b : tensor<6x10xf32>, tensor<10xf32>) outs(%e : tensor<6x10xf32>) {
  ^bb0(%u: f32, %v: f32, %out: f32):
    %scale = arith.mulf %half, %three : f32
    %sum = arith.addf %u, %v : f32
    %t = math.tanh %sum : f32
    %r = arith.mulf %t, %scale : f32
    linalg.yield %r : f32
  } -> tensor<6x10xf32>
  return %y : tensor<6x10xf32>
}
func.func @mlp(%x: tensor<6x7xf32>, %w: tensor<7x10xf32>, %b: tensor<10xf32>) -> (tensor<6x10xf32>, tensor<6xf32>) {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<6x10xf32>
  %c = linalg.fill ins(%zero : f32) outs(%e : tensor<6x10xf32>) -> tensor<6x10xf32>
  %p = linalg.matmul ins(%x, %w : tensor<6x7xf32>, tensor<7x10xf32>) outs(%c : tensor<6x10xf32>) -> tensor<6x10xf32>
  %y = call @activate(%p, %b) : (tensor<6x10xf32>, tensor<10xf32>) -> tensor<6x10xf32>
  %start = arith.constant dense<[0.5, 1.5, 2.5, 3.5, 4.5, 5.5]> : tensor<6xf32>
  %s = linalg.generic {indexing_maps = [#rows, #row], iterator_types = ["parallel", "reduction"]}
      ins(%y : tensor<6x10xf32>) outs(%start : tensor<6xf32>) {
  ^bb0(%u: f32, %total: f32):
    %j = linalg.index 1 : index
    %n = arith.index_cast %j : index to i32
    %f = arith.sitofp %n : i32 to f32
    %term = arith.mulf %u, %f : f32
    %r = arith.addf %total, %term : f32
    linalg.yield %r : f32
  } -> tensor<6xf32>
  return %y, %s : tensor<6x10xf32>, tensor<6xf32>
}
