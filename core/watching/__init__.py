"""`xnpy.profile` and `xnpy.check_finite`, which watch the ops of one thread through its hook."""

from xnpy.core.watching.finite import check_finite
from xnpy.core.watching.profiling import Profile, profile

__all__ = ["Profile", "check_finite", "profile"]
