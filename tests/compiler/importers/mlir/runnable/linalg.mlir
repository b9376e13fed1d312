func.func @main() {
  %c0 = arith.constant 0 : index
  %half = arith.constant 0.5 : f32
  %x = arith.constant dense<[[1.0, -2.0, 3.0], [4.0, 5.5, -6.0], [7.0, 8.0, 0.25]]> : tensor<3x3xf32>
  %kernel = arith.constant dense<[[0.5, -1.0], [2.0, 0.125]]> : tensor<2x2xf32>
  %padded = tensor.pad %x low[1, 0] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %half : f32
  } : tensor<3x3xf32> to tensor<4x5xf32>
  %empty = tensor.empty() : tensor<3x4xf32>
  %initial = linalg.fill ins(%half : f32) outs(%empty : tensor<3x4xf32>) -> tensor<3x4xf32>
  %convolved = linalg.conv_2d ins(%padded, %kernel : tensor<4x5xf32>, tensor<2x2xf32>) outs(%initial : tensor<3x4xf32>) -> tensor<3x4xf32>
  %product = linalg.matmul ins(%x, %convolved : tensor<3x3xf32>, tensor<3x4xf32>) outs(%initial : tensor<3x4xf32>) -> tensor<3x4xf32>
  %result = vector.transfer_read %product[%c0, %c0], %half : tensor<3x4xf32>, vector<4x4xf32>
  vector.print %result : vector<4x4xf32>
  return
}
