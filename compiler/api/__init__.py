"""The compiler's interface: the only package that `app/` and `import passlens` import from.

Each module groups the names for one job, so that a command imports only what it runs. This one has errors and limits.
"""

from passlens.compiler.errors import CannotExecute, InputError, PassFailed, PasslensError
from passlens.compiler.limits import MEMORY, TIME, UNPACKED, UPLOAD, Limits, get_limits, use_limits
