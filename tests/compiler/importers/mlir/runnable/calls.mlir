func.func private @divide(%x: i64, %y: i64) -> (i64, i64) {
  %quotient = arith.divsi %x, %y : i64
  %remainder = arith.remsi %x, %y : i64
  return %quotient, %remainder : i64, i64
}
func.func @main() {
  %zero = arith.constant 0 : i64
  %three = arith.constant 3 : i64
  %start = arith.constant 7654321 : i64
  %last = scf.while (%x = %start) : (i64) -> i64 {
    %is_positive = arith.cmpi sgt, %x, %zero : i64
    scf.condition(%is_positive) %x : i64
  } do {
  ^bb0(%x: i64):
    %next, %digit = func.call @divide(%x, %three) : (i64, i64) -> (i64, i64)
    %case = arith.index_cast %digit : i64 to index
    %chosen = scf.index_switch %case -> i64
    case 0 {
      scf.yield %next : i64
    }
    case 2 {
      %negated = arith.subi %zero, %x : i64
      scf.yield %negated : i64
    }
    default {
      scf.yield %digit : i64
    }
    vector.print %chosen : i64
    scf.yield %next : i64
  }
  return
}
