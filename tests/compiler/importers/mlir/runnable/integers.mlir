func.func @main() {
  %a = arith.constant dense<[-7, 2147483647, 13, -2147483647]> : vector<4xi32>
  %b = arith.constant dense<[2, 5, 31, 3]> : vector<4xi32>
  %0 = arith.addi %a, %b : vector<4xi32>
  vector.print %0 : vector<4xi32>
  %1 = arith.muli %a, %b : vector<4xi32>
  vector.print %1 : vector<4xi32>
  %2 = arith.divsi %a, %b : vector<4xi32>
  vector.print %2 : vector<4xi32>
  %3 = arith.divui %a, %b : vector<4xi32>
  vector.print %3 : vector<4xi32>
  %4 = arith.remsi %a, %b : vector<4xi32>
  vector.print %4 : vector<4xi32>
  %5 = arith.remui %a, %b : vector<4xi32>
  vector.print %5 : vector<4xi32>
  %6 = arith.floordivsi %a, %b : vector<4xi32>
  vector.print %6 : vector<4xi32>
  %7 = arith.ceildivsi %a, %b : vector<4xi32>
  vector.print %7 : vector<4xi32>
  %8 = arith.shli %a, %b : vector<4xi32>
  vector.print %8 : vector<4xi32>
  %9 = arith.shrsi %a, %b : vector<4xi32>
  vector.print %9 : vector<4xi32>
  %10 = arith.shrui %a, %b : vector<4xi32>
  vector.print %10 : vector<4xi32>
  %11 = arith.minui %a, %b : vector<4xi32>
  vector.print %11 : vector<4xi32>
  %12 = arith.maxsi %a, %b : vector<4xi32>
  vector.print %12 : vector<4xi32>
  %13 = arith.xori %a, %b : vector<4xi32>
  vector.print %13 : vector<4xi32>
  %14 = math.absi %a : vector<4xi32>
  vector.print %14 : vector<4xi32>
  %15 = math.ctlz %a : vector<4xi32>
  vector.print %15 : vector<4xi32>
  %16 = math.cttz %a : vector<4xi32>
  vector.print %16 : vector<4xi32>
  %17 = math.ctpop %a : vector<4xi32>
  vector.print %17 : vector<4xi32>
  %18 = arith.cmpi ult, %a, %b : vector<4xi32>
  vector.print %18 : vector<4xi1>
  %19 = arith.trunci %a : vector<4xi32> to vector<4xi8>
  vector.print %19 : vector<4xi8>
  %20 = arith.extui %a : vector<4xi32> to vector<4xi64>
  vector.print %20 : vector<4xi64>
  %21 = arith.uitofp %a : vector<4xi32> to vector<4xf32>
  vector.print %21 : vector<4xf32>
  %22 = vector.reduction <mul>, %a : vector<4xi32> into i32
  vector.print %22 : i32
  %23 = vector.reduction <minui>, %a : vector<4xi32> into i32
  vector.print %23 : i32
  %24 = vector.reduction <xor>, %a : vector<4xi32> into i32
  vector.print %24 : i32
  return
}
