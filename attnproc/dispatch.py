"""What a program may want to know of the choices made for it."""

from attnproc.runtime.choosing import BackendRefused, Explanation, backends_used, forget
from attnproc.runtime.selfcheck import failures
from attnproc.runtime.warnings import FallbackWarning

__all__ = ["BackendRefused", "Explanation", "FallbackWarning", "backends_used", "failures", "forget"]
