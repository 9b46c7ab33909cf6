"""What `flock` does on the file systems of clusters, for a process that calls `mount`."""

import errno
import fcntl
import os
import socket

# Cray's DVS, which serves NERSC's homes, gives the kernel's own ENOTSUPP. Lustre's noflock gives ENOSYS.
REFUSALS = {"dvs": 524, "noflock": errno.ENOSYS}
KINDS = [*REFUSALS, "localflock"]


def flock_of(kind):
    """With localflock, each process is the only one on its node, so that it gets every lock."""

    def flock(descriptor, operation):
        if kind in REFUSALS:
            raise OSError(REFUSALS[kind], os.strerror(REFUSALS[kind]))

    return flock


def mount(kind, host, rank=0):
    """For good, so only in a process of its own. With a `host`, the ranks are on nodes of that name and a number."""
    fcntl.flock = flock_of(kind)
    if host:
        socket.gethostname = lambda: f"{host}{rank}"
