// PIPELINE: canonicalize,resolve-shaped-type-result-dims,linalg-generalize-named-ops,BUFFERIZE,buffer-deallocation-pipeline,drop-equivalent-buffer-results,convert-linalg-to-loops,expand-strided-metadata,canonicalize,convert-scf-to-cf
func.func @update(%rows: tensor<?x5xbf16>, %state: tensor<5xbf16>, %is_doubled: i1) -> tensor<5xbf16> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %rows, %c0 : tensor<?x5xbf16>
  %last = scf.for %i = %c0 to %n step %c1 iter_args(%s = %state) -> tensor<5xbf16> {
    %row = tensor.extract_slice %rows[%i, 0] [1, 5] [1, 1] : tensor<?x5xbf16> to tensor<5xbf16>
    %term = scf.if %is_doubled -> tensor<5xbf16> {
      %e = tensor.empty() : tensor<5xbf16>
      %twice = linalg.map { arith.addf } ins(%row, %row : tensor<5xbf16>, tensor<5xbf16>) outs(%e : tensor<5xbf16>)
      scf.yield %twice : tensor<5xbf16>
    } else {
      scf.yield %row : tensor<5xbf16>
    }
    %next = linalg.map { arith.addf } ins(%s, %term : tensor<5xbf16>, tensor<5xbf16>) outs(%s : tensor<5xbf16>)
    scf.yield %next : tensor<5xbf16>
  }
  return %last : tensor<5xbf16>
}
func.func @project(%m: tensor<?x?xf32>, %v: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?xf32> {
  %r = linalg.matvec ins(%m, %v : tensor<?x?xf32>, tensor<?xf32>) outs(%y : tensor<?xf32>) -> tensor<?xf32>
  return %r : tensor<?xf32>
}
