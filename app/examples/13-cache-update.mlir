// Title: Reshapes fold into slices
// Each head writes a new key into a cache of any length. The reshape that only adds unit dimensions is folded;
// the one that splits a dimension is declined, with the reason.
// Passes: fold-reassociative-reshapes
func.func @update_cache(%keys: tensor<32xf32>, %cache: tensor<4x?x8xf32>) -> tensor<4x?x8xf32> {
  %heads = tensor.expand_shape %keys [[0, 1, 2]] output_shape [4, 1, 8] : tensor<32xf32> into tensor<4x1x8xf32>
  %first = tensor.insert_slice %heads into %cache[0, 0, 0] [4, 1, 8] [1, 1, 1]
      : tensor<4x1x8xf32> into tensor<4x?x8xf32>
  %second = scf.forall (%head) in (4) shared_outs(%out = %first) -> (tensor<4x?x8xf32>) {
    %key = tensor.extract_slice %heads[%head, 0, 0] [1, 1, 8] [1, 1, 1] : tensor<4x1x8xf32> to tensor<8xf32>
    %turned = arith.negf %key : tensor<8xf32>
    %padded = tensor.expand_shape %turned [[0, 1, 2]] output_shape [1, 1, 8] : tensor<8xf32> into tensor<1x1x8xf32>
    scf.forall.in_parallel {
      tensor.parallel_insert_slice %padded into %out[%head, 1, 0] [1, 1, 8] [1, 1, 1]
          : tensor<1x1x8xf32> into tensor<4x?x8xf32>
    }
  }
  return %second : tensor<4x?x8xf32>
}
