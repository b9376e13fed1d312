func.func @main(%x: tensor<6x5xf32>, %rows: tensor<3x1xi32>) -> (tensor<8x5xf32>, tensor<8x7xf32>, tensor<6x5xf32>, tensor<6x5xf32>) {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sorted = "stablehlo.sort"(%x) <{dimension = 1 : i64, is_stable = true}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %is_less = stablehlo.compare LT, %a, %b, FLOAT : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %is_less : tensor<i1>
  }) : (tensor<6x5xf32>) -> tensor<6x5xf32>
  %middle = stablehlo.slice %x [1:3, 0:5] : (tensor<6x5xf32>) -> tensor<2x5xf32>
  %joined = stablehlo.concatenate %middle, %sorted, dim = 0 : (tensor<2x5xf32>, tensor<6x5xf32>) -> tensor<8x5xf32>
  %padded = stablehlo.pad %x, %zero, low = [1, 1], high = [1, 1], interior = [0, 0] : (tensor<6x5xf32>, tensor<f32>) -> tensor<8x7xf32>
  %updates = stablehlo.slice %x [0:3, 0:5] : (tensor<6x5xf32>) -> tensor<3x5xf32>
  %scattered = "stablehlo.scatter"(%x, %rows, %updates) <{scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (tensor<6x5xf32>, tensor<3x1xi32>, tensor<3x5xf32>) -> tensor<6x5xf32>
  %prefixes = "stablehlo.reduce_window"(%x, %zero) <{padding = dense<[[0, 0], [4, 0]]> : tensor<2x2xi64>, window_dimensions = array<i64: 1, 5>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
  }) : (tensor<6x5xf32>, tensor<f32>) -> tensor<6x5xf32>
  return %joined, %padded, %scattered, %prefixes : tensor<8x5xf32>, tensor<8x7xf32>, tensor<6x5xf32>, tensor<6x5xf32>
}
