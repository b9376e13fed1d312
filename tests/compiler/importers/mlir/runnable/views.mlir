func.func private @printMemrefF32(memref<*xf32>)
func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c4 = arith.constant 4 : index
  %c6 = arith.constant 6 : index
  %matrix = memref.alloc(%c4) : memref<?x6xf32>
  scf.parallel (%i, %j) = (%c0, %c0) to (%c4, %c6) step (%c1, %c1) {
    %position = affine.apply affine_map<(i, j) -> (i * 7 - j * 3 mod 4 + j floordiv 2)>(%i, %j)
    %integer = arith.index_cast %position : index to i32
    %element = arith.sitofp %integer : i32 to f32
    memref.store %element, %matrix[%i, %j] : memref<?x6xf32>
  }
  %window = memref.subview %matrix[1, 1] [3, 3] [1, 2] : memref<?x6xf32> to memref<3x3xf32, strided<[6, 2], offset: 7>>
  %copy = memref.alloca() : memref<3x3xf32>
  linalg.transpose ins(%window : memref<3x3xf32, strided<[6, 2], offset: 7>>) outs(%copy : memref<3x3xf32>) permutation = [1, 0]
  %flat = memref.collapse_shape %copy [[0, 1]] : memref<3x3xf32> into memref<9xf32>
  %first = memref.cast %window : memref<3x3xf32, strided<[6, 2], offset: 7>> to memref<*xf32>
  call @printMemrefF32(%first) : (memref<*xf32>) -> ()
  %second = memref.cast %flat : memref<9xf32> to memref<*xf32>
  call @printMemrefF32(%second) : (memref<*xf32>) -> ()
  memref.dealloc %matrix : memref<?x6xf32>
  return
}
