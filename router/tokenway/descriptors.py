"""Whether this process is running out of file descriptors."""

import errno
import os
import resource

_CROWDED_SHARE = 0.9
# The last is what connecting gives when no local port is left.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit if limit > 0 else 2**31


def is_crowded() -> bool:
    return _lowest_free() >= _CROWDED_SHARE * descriptor_limit()


def is_own_shortage(cause: BaseException | str) -> bool:
    """Whether a failure to connect is the router's. grpcio gives the cause only in words."""
    if isinstance(cause, OSError) and cause.errno in _SHORTAGES:
        return True
    # A failed look-up of a name hides the cause.
    return os.strerror(errno.EMFILE) in str(cause) or _lowest_free() >= descriptor_limit()


def _lowest_free() -> int:
    """The system hands out the lowest free number, so this many are surely in use."""
    try:
        os.close(number := os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return descriptor_limit() if error.errno in _SHORTAGES else 0
    return number
