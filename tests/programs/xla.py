"""XLA:CPU as a reference implementation for modules given as text."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend, xla
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import mhlo, stablehlo

mhlo.register_mhlo_passes()
stablehlo.register_stablehlo_passes()
_HLO = xla_client.hlo if hasattr(xla_client, "hlo") else xla_client._xla


def parse_hlo(text):
    """Parse `text` with XLA's parser, which raises if it is invalid."""
    return _HLO.hlo_module_from_text(text)


def compile_stablehlo(text):
    """Compile the StableHLO `text` into a function from device arrays to a list of device arrays."""
    client = backend.get_backend("cpu")
    devices = xla_client.DeviceList(tuple(client.devices()[:1]))
    executable = client.compile_and_load(text, devices, xla_client.CompileOptions())
    return lambda *arrays: executable.execute(arrays)


def copy_to_device(arrays):
    with jax.enable_x64():
        return [jax.device_put(x, jax.devices("cpu")[0]) for x in arrays]


def run_on_xla(text, *inputs):
    with jax.enable_x64():
        return [np.asarray(x) for x in compile_stablehlo(text)(*copy_to_device(inputs))]


def convert_to_hlo(text):
    """Return XLA's conversion of the StableHLO `text` to HLO."""
    computation = xla_client._xla.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
    return computation.as_hlo_text(print_large_constants=True)


def run_mlir_passes(text, passes="", generic=False):
    """Return `text` after MLIR parses it, verifies it, runs `passes` and prints it."""
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
        return module.operation.get_asm(print_generic_op_form=generic)


def run_scheduled_hlo(text, *inputs):
    """Run the scheduled HLO `text` on XLA:CPU's back end, with no HLO pass after it, and return the output arrays."""
    proto, stage = parse_hlo(text).as_serialized_hlo_module_proto(), xla.PipelineStage.POST_SCHEDULER
    result = xla_client.XlaComputation(proto).program_shape().result_shape()

    def create_placeholder(*arguments):
        shapes = result.tuple_shapes() if result.is_tuple() else [result]
        zeros = [jnp.zeros(shape.dimensions(), shape.numpy_dtype()) for shape in shapes]
        return zeros if result.is_tuple() else zeros[0]

    arrays = [jnp.array(x) for x in inputs]
    lowered = jax.jit(create_placeholder, keep_unused=True).lower(*arrays)
    xla.register_hlo_module_transformation(lambda _: proto, name="replace", stage=stage, platforms="cpu")
    try:
        compiled = lowered.compile()
    finally:
        xla.clear_hlo_module_transformation("replace", stage, "cpu")
    return [np.asarray(x) for x in jax.tree.leaves(compiled(*arrays))]
