func.func @main() {
  %a = arith.constant dense<[-2.5, 0.5, 3.5, 100.25]> : vector<4xf32>
  %b = arith.constant dense<[0.75, 0x7FC00000, -2.0, 0.0]> : vector<4xf32>
  %0 = arith.divf %a, %b : vector<4xf32>
  vector.print %0 : vector<4xf32>
  %1 = arith.remf %a, %b : vector<4xf32>
  vector.print %1 : vector<4xf32>
  %2 = arith.maximumf %a, %b : vector<4xf32>
  vector.print %2 : vector<4xf32>
  %3 = arith.minnumf %a, %b : vector<4xf32>
  vector.print %3 : vector<4xf32>
  %4 = math.round %a : vector<4xf32>
  vector.print %4 : vector<4xf32>
  %5 = math.roundeven %a : vector<4xf32>
  vector.print %5 : vector<4xf32>
  %6 = math.floor %a : vector<4xf32>
  vector.print %6 : vector<4xf32>
  %7 = math.trunc %a : vector<4xf32>
  vector.print %7 : vector<4xf32>
  %8 = math.exp %a : vector<4xf32>
  vector.print %8 : vector<4xf32>
  %9 = math.log %a : vector<4xf32>
  vector.print %9 : vector<4xf32>
  %10 = math.rsqrt %a : vector<4xf32>
  vector.print %10 : vector<4xf32>
  %11 = math.sin %a : vector<4xf32>
  vector.print %11 : vector<4xf32>
  %12 = math.tanh %a : vector<4xf32>
  vector.print %12 : vector<4xf32>
  %13 = math.copysign %a, %b : vector<4xf32>
  vector.print %13 : vector<4xf32>
  %14 = math.fma %a, %a, %b : vector<4xf32>
  vector.print %14 : vector<4xf32>
  %15 = arith.cmpf uge, %a, %b : vector<4xf32>
  vector.print %15 : vector<4xi1>
  %16 = arith.cmpf one, %a, %b : vector<4xf32>
  vector.print %16 : vector<4xi1>
  %17 = arith.fptosi %a : vector<4xf32> to vector<4xi32>
  vector.print %17 : vector<4xi32>
  %18 = arith.bitcast %a : vector<4xf32> to vector<4xi32>
  vector.print %18 : vector<4xi32>
  %19 = vector.reduction <maxnumf>, %b : vector<4xf32> into f32
  vector.print %19 : f32
  return
}
