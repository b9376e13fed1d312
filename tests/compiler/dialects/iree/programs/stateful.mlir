util.global private mutable @total = dense<1.0> : tensor<3xf32>
util.global private @scale = dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
func.func @main(%x: tensor<?x3xf32>, %k: f32) -> (tensor<?x3xf32>, tensor<3xf32>) {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x3xf32>
  %s = util.global.load @scale : tensor<3xf32>
  %s2 = arith.mulf %s, %s : tensor<3xf32>
  %t = util.global.load @total : tensor<3xf32>
  %e = tensor.empty(%n) : tensor<?x3xf32>
  %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]} ins(%x, %s2 : tensor<?x3xf32>, tensor<3xf32>) outs(%e : tensor<?x3xf32>) {
  ^bb0(%a: f32, %b: f32, %o: f32):
    %m = arith.mulf %a, %b : f32
    %p = arith.addf %m, %k : f32
    linalg.yield %p : f32
  } -> tensor<?x3xf32>
  %r = linalg.reduce { arith.addf } ins(%y : tensor<?x3xf32>) outs(%t : tensor<3xf32>) dimensions = [0]
  util.global.store %r, @total : tensor<3xf32>
  return %y, %r : tensor<?x3xf32>, tensor<3xf32>
}
