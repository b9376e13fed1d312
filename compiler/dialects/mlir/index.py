"""The `index` dialect, on a 64-bit target."""

from passlens.compiler.ops import Dialect

from .op_builders import define_equivalent

dialect = Dialect()

_ARITH_NAMES = (
    "add:addi sub:subi mul:muli divs:divsi divu:divui ceildivs:ceildivsi ceildivu:ceildivui floordivs:floordivsi"
    " rems:remsi remu:remui maxs:maxsi maxu:maxui mins:minsi minu:minui shl:shli shrs:shrsi shru:shrui and:andi or:ori"
    " xor:xori cmp:cmpi casts:index_cast castu:index_castui constant:constant bool.constant:constant"
)
for _name, _, _equivalent in (word.partition(":") for word in _ARITH_NAMES.split()):
    define_equivalent(dialect, f"index.{_name}", f"arith.{_equivalent}")
