// PIPELINE: func.func(affine-loop-tile{tile-size=3},affine-simplify-structures,affine-loop-unroll{unroll-factor=2},affine-scalrep,affine-loop-normalize,canonicalize,lower-affine,loop-invariant-code-motion,cse),convert-scf-to-cf,canonicalize
// PIPELINE: func.func(affine-loop-fusion,affine-loop-unroll-jam,affine-data-copy-generate{generate-dma=false fast-mem-space=0},affine-parallelize,canonicalize,lower-affine,arith-expand)
// PIPELINE: func.func(affine-loop-coalescing,canonicalize,lower-affine,scf-for-loop-canonicalization,scf-for-loop-range-folding,scf-for-to-while,sccp,canonicalize),convert-scf-to-cf
memref.global "private" constant @weights : memref<3xf32> = dense<[0.25, 0.5, 0.125]>
func.func @stencil(%in: memref<8x9xf32>, %out: memref<8x7xf32>, %sums: memref<8xf32>) {
  %weights = memref.get_global @weights : memref<3xf32>
  %blurred = memref.alloc() : memref<8x7xf32>
  %zero = arith.constant 0.0 : f32
  affine.for %i = 0 to 8 {
    affine.for %j = 0 to 7 {
      %total = affine.for %k = 0 to 3 iter_args(%so_far = %zero) -> f32 {
        %x = affine.load %in[%i, %j + %k] : memref<8x9xf32>
        %w = affine.load %weights[%k] : memref<3xf32>
        %term = arith.mulf %x, %w : f32
        %next = arith.addf %so_far, %term : f32
        affine.yield %next : f32
      }
      affine.store %total, %blurred[%i, %j] : memref<8x7xf32>
    }
  }
  affine.for %i = 0 to 8 {
    affine.for %j = 0 to 7 {
      %x = affine.load %blurred[%i, 6 - %j] : memref<8x7xf32>
      affine.if affine_set<(i, j) : (i - j >= 0, j mod 2 == 0)>(%i, %j) {
        affine.store %x, %out[%i, %j] : memref<8x7xf32>
      } else {
        %y = arith.negf %x : f32
        affine.store %y, %out[%i, %j] : memref<8x7xf32>
      }
    }
  }
  affine.for %i = 1 to 8 {
    %before = affine.load %sums[%i - 1] : memref<8xf32>
    %x = affine.load %in[%i floordiv 2, %i ceildiv 3] : memref<8x9xf32>
    %sum = arith.addf %before, %x : f32
    affine.store %sum, %sums[%i] : memref<8xf32>
  }
  memref.dealloc %blurred : memref<8x7xf32>
  return
}
