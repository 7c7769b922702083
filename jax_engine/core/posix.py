"""File locks, which Windows lacks. `fcntl` is imported only when needed, so the package and `--help` load there."""

from importlib import import_module


def require_posix(feature: str) -> None:
    try:
        import_module("fcntl")
    except ImportError:
        raise OSError(f"{feature} is not supported on Windows; run it on Linux, or under WSL") from None


def try_lock(descriptor: int) -> bool:
    """Returns False if the file is locked already. The system frees a lock when its holder dies, so none is stale."""
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
