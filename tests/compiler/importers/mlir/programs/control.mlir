// PIPELINE: inline,sccp,canonicalize,arith-expand,control-flow-sink,convert-scf-to-cf,canonicalize,cse,symbol-dce
// PIPELINE: convert-scf-to-cf,inline,lift-cf-to-scf,canonicalize,remove-dead-values
func.func private @gcd(%a: i32, %b: i32) -> i32 {
  %zero = arith.constant 0 : i32
  %r:2 = scf.while (%x = %a, %y = %b) : (i32, i32) -> (i32, i32) {
    %going = arith.cmpi ne, %y, %zero : i32
    scf.condition(%going) %x, %y : i32, i32
  } do {
  ^bb0(%x: i32, %y: i32):
    %rest = arith.remui %x, %y : i32
    scf.yield %y, %rest : i32, i32
  }
  return %r#0 : i32
}
func.func @control(%numbers: tensor<9xi32>, %scale: f32) -> (i32, f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %c9 = arith.constant 9 : index
  %twelve = arith.constant 12 : i32
  %five = arith.constant -5 : i32
  %r:2 = scf.for %i = %c0 to %c9 step %c1 iter_args(%n = %twelve, %f = %scale) -> (i32, f32) {
    %x = tensor.extract %numbers[%i] : tensor<9xi32>
    %way = arith.remui %i, %c3 : index
    %m = scf.index_switch %way -> i32
    case 0 {
      %g = func.call @gcd(%x, %twelve) : (i32, i32) -> i32
      scf.yield %g : i32
    }
    case 2 {
      %q = arith.floordivsi %x, %five : i32
      scf.yield %q : i32
    }
    default {
      %q = arith.ceildivsi %n, %five : i32
      scf.yield %q : i32
    }
    %is_small = arith.cmpi slt, %m, %x : i32
    %g = scf.if %is_small -> f32 {
      %s = math.sin %f : f32
      scf.yield %s : f32
    } else {
      %v = scf.execute_region -> f32 {
        %t = arith.sitofp %m : i32 to f32
        %s = arith.addf %t, %f : f32
        scf.yield %s : f32
      }
      scf.yield %v : f32
    }
    %sum = arith.addi %n, %m : i32
    scf.yield %sum, %g : i32, f32
  }
  return %r#0, %r#1 : i32, f32
}
