// PIPELINE: convert-elementwise-to-linalg,linalg-generalize-named-ops,linalg-fold-unit-extent-dims,linalg-fuse-elementwise-ops,canonicalize,BUFFERIZE,convert-linalg-to-loops,expand-strided-metadata,lower-affine,convert-scf-to-cf
// PIPELINE: convert-elementwise-to-linalg,convert-tensor-to-linalg,one-shot-bufferize,canonicalize,convert-linalg-to-parallel-loops,fold-memref-alias-ops,canonicalize
func.func @convnet(%image: tensor<1x6x6x2xf32>, %filter: tensor<3x3x2x4xf32>) -> tensor<4x9xf32> {
  %zero = arith.constant 0.0 : f32
  %low = arith.constant -1.0e9 : f32
  %padded = tensor.pad %image low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%n: index, %h: index, %w: index, %c: index):
    tensor.yield %zero : f32
  } : tensor<1x6x6x2xf32> to tensor<1x8x8x2xf32>
  %e = tensor.empty() : tensor<1x6x6x4xf32>
  %z = linalg.fill ins(%zero : f32) outs(%e : tensor<1x6x6x4xf32>) -> tensor<1x6x6x4xf32>
  %conv = linalg.conv_2d_nhwc_hwcf {dilations = dense<1> : tensor<2xi64>, strides = dense<1> : tensor<2xi64>}
      ins(%padded, %filter : tensor<1x8x8x2xf32>, tensor<3x3x2x4xf32>) outs(%z : tensor<1x6x6x4xf32>) -> tensor<1x6x6x4xf32>
  %squared = arith.mulf %conv, %conv : tensor<1x6x6x4xf32>
  %window = tensor.empty() : tensor<2x2xf32>
  %f = tensor.empty() : tensor<1x3x3x4xf32>
  %floor = linalg.fill ins(%low : f32) outs(%f : tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32>
  %pooled = linalg.pooling_nhwc_max {dilations = dense<1> : vector<2xi64>, strides = dense<2> : vector<2xi64>}
      ins(%squared, %window : tensor<1x6x6x4xf32>, tensor<2x2xf32>) outs(%floor : tensor<1x3x3x4xf32>) -> tensor<1x3x3x4xf32>
  %flat = tensor.collapse_shape %pooled [[0, 1, 2], [3]] : tensor<1x3x3x4xf32> into tensor<9x4xf32>
  %g = tensor.empty() : tensor<4x9xf32>
  %turned = linalg.transpose ins(%flat : tensor<9x4xf32>) outs(%g : tensor<4x9xf32>) permutation = [1, 0]
  %ramp = tensor.generate {
  ^bb0(%i: index):
    %n = arith.index_cast %i : index to i64
    %x = arith.sitofp %n : i64 to f32
    tensor.yield %x : f32
  } : tensor<4xf32>
  %sums = linalg.reduce ins(%turned : tensor<4x9xf32>) outs(%ramp : tensor<4xf32>) dimensions = [1]
    (%x: f32, %total: f32) {
      %next = arith.subf %total, %x : f32
      linalg.yield %next : f32
    }
  %h = tensor.empty() : tensor<4x9xf32>
  %spread = linalg.broadcast ins(%sums : tensor<4xf32>) outs(%h : tensor<4x9xf32>) dimensions = [1]
  %y = linalg.map { arith.subf } ins(%turned, %spread : tensor<4x9xf32>, tensor<4x9xf32>) outs(%h : tensor<4x9xf32>)
  return %y : tensor<4x9xf32>
}
