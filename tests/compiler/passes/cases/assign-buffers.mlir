// RUN: passlens opt %s --split-input-file --passes assign-buffers,assign-buffers | filecheck %s

// The argument and two buffers: the third value reuses the memory of the first.
// CHECK: module attributes {passlens.peak_bytes = 768 : i64}
// CHECK: %[[A:.*]] = memref.alloc() {passlens.offset = 0 : i64} : memref<64xf32>
// CHECK-NEXT: %[[SINE:.*]] = stablehlo.sine %arg0
// CHECK-NEXT: bufferization.materialize_in_destination %[[SINE]] in writable %[[A]]
// CHECK-NEXT: memref.alloc() {passlens.offset = 256 : i64}
// CHECK-NEXT: %[[READ:.*]] = bufferization.to_tensor %[[A]]
// CHECK-NEXT: stablehlo.cosine %[[READ]]
// CHECK: memref.alloc() {passlens.offset = 0 : i64}
func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
  %0 = stablehlo.sine %x : tensor<64xf32>
  %1 = stablehlo.cosine %0 : tensor<64xf32>
  %2 = stablehlo.tanh %1 : tensor<64xf32>
  return %2 : tensor<64xf32>
}

// -----

// A reshape allocates no memory, and extends the live range of its operand.
// CHECK: passlens.peak_bytes = 1024
// CHECK: passlens.offset = 0
// CHECK: passlens.offset = 256
// CHECK: passlens.offset = 512
func.func @main(%x: tensor<64xf32>) -> (tensor<8x8xf32>, tensor<64xf32>) {
  %0 = stablehlo.sine %x : tensor<64xf32>
  %view = stablehlo.reshape %0 : (tensor<64xf32>) -> tensor<8x8xf32>
  %1 = stablehlo.cosine %0 : tensor<64xf32>
  %2 = stablehlo.tanh %1 : tensor<64xf32>
  return %view, %2 : tensor<8x8xf32>, tensor<64xf32>
}
