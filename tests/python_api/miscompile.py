"""Plants a fault in the installed XLA."""

from contextlib import contextmanager

from jax.extend import xla


@contextmanager
def miscompile_cosine():
    """Within the context, a pass of XLA:CPU turns every cosine into a negation."""

    def replace_opcode(proto):
        # Field 2 of HloInstructionProto is the opcode; a name of the same length keeps every size valid.
        return proto.replace(b"\x12\x06cosine", b"\x12\x06negate")

    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(replace_opcode, name="fault", stage=stage, platforms="cpu")
    try:
        yield
    finally:
        xla.clear_hlo_module_transformation("fault", stage, "cpu")
