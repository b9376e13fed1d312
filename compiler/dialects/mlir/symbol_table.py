"""Functions other than a module's own `func.func`s."""

from dataclasses import dataclass

from passlens.compiler.ir import Function


@dataclass(frozen=True, eq=False, repr=False)
class ForeignFunction(Function):
    """A function of another dialect or in a nested module. `visibility` holds all the keywords before its name."""

    op_name: str = "func.func"
    container: str = ""
    """The path of the enclosing modules, such as `kernels::`, which prefixes its name."""
    keywords: str = ""
    """The keywords after its signature, such as ` kernel`."""
    shared: int = 0
    private: int = 0
    """How many of a kernel's last parameters are shared and private memory."""

    @property
    def is_public(self) -> bool:
        is_hidden = not {"private", "internal"}.isdisjoint(self.visibility.split())
        return not (self.container or is_hidden or self.is_external)
