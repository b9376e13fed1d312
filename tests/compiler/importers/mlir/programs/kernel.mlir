// PIPELINE: canonicalize,gpu-launch-sink-index-computations,gpu-kernel-outlining,gpu.module(canonicalize,cse,gpu.func(loop-invariant-code-motion,cse)),convert-scf-to-cf,canonicalize
// PIPELINE: func.func(gpu-eliminate-barriers),gpu-decompose-memrefs,canonicalize,lower-affine,gpu-kernel-outlining
func.func @kernels(%x: memref<3x40xf32>, %reversed: memref<3x40xf32>, %totals: memref<3xf32>, %counts: memref<2xi32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %c3 = arith.constant 3 : index
  %c39 = arith.constant 39 : index
  %c40 = arith.constant 40 : index
  %device = gpu.alloc () : memref<3x40xf32>
  gpu.memcpy %device, %x : memref<3x40xf32>, memref<3x40xf32>
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c3, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c40, %sy = %c1, %sz = %c1)
      workgroup(%row : memref<40xf32, #gpu.address_space<workgroup>>) {
    %v = memref.load %device[%bx, %tx] : memref<3x40xf32>
    memref.store %v, %row[%tx] : memref<40xf32, #gpu.address_space<workgroup>>
    gpu.barrier
    %mirror = arith.subi %c39, %tx : index
    %prefix = scf.for %k = %c0 to %mirror step %c3 iter_args(%so_far = %v) -> f32 {
      %w = memref.load %row[%k] : memref<40xf32, #gpu.address_space<workgroup>>
      %next = arith.addf %so_far, %w : f32
      scf.yield %next : f32
    }
    memref.store %prefix, %reversed[%bx, %mirror] : memref<3x40xf32>
    %total = gpu.all_reduce add %prefix uniform {} : (f32) -> f32
    %is_first = arith.cmpi eq, %tx, %c0 : index
    scf.if %is_first {
      memref.store %total, %totals[%bx] : memref<3xf32>
    }
    gpu.terminator
  }
  gpu.launch blocks(%bx, %by, %bz) in (%gx = %c3, %gy = %c1, %gz = %c1) threads(%tx, %ty, %tz) in (%sx = %c40, %sy = %c1, %sz = %c1) {
    %v = memref.load %x[%bx, %tx] : memref<3x40xf32>
    %zero = arith.constant 0.0 : f32
    %one = arith.constant 1 : i32
    %is_negative = arith.cmpf olt, %v, %zero : f32
    %bin = arith.select %is_negative, %c0, %c1 : index
    %old = memref.atomic_rmw addi %one, %counts[%bin] : (i32, memref<2xi32>) -> i32
    gpu.terminator
  }
  gpu.dealloc %device : memref<3x40xf32>
  return
}
