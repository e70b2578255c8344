"""The errors that users are meant to read. Each names what was found, the cause and the way out."""

import errno
import functools
import os
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class RblnQuantError(Exception):
    """Refused input or a failed check."""

    exit_status = 1


class UsageError(RblnQuantError):
    """An argument that is invalid whatever the checkpoint holds."""

    exit_status = 2


class SdkError(RblnQuantError):
    """The vendor's SDK is missing or failed."""

    exit_status = 3


class ResumableError(RblnQuantError):
    """The machine failed, not the input: finished layers are kept for the next run."""


def some(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + more


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is neither None nor one of the choices."""
    allowed = list(choices)
    if value is not None and value not in allowed:
        raise UsageError(f"{option} must be one of {', '.join(allowed)}, not {value!r}.")


def check_count(option: str, value: object, least: int = 1) -> None:
    """Refuse a value that is neither None nor a whole number from `least` up to what torch takes."""
    if value is not None and (type(value) is not int or not least <= value < 2**62):
        raise UsageError(f"{option} must be a whole number from {least} to 2**62, not {value!r}.")


def _path_trouble(error: Exception, arguments: Iterable[object]) -> str | None:
    """What is wrong with a path, if that is the cause of an error that pathlib or a library raised."""
    names = [os.fspath(value) for value in arguments if isinstance(value, str | os.PathLike)]
    if isinstance(error, RuntimeError) and str(error).startswith("Symlink loop"):
        return f"{error}. Remove the link, or give another path."
    if isinstance(error, OSError) and error.errno == errno.ELOOP:
        return f"{error.filename} is a loop of links. Remove the link, or give another path."
    if isinstance(error, RuntimeError) and "home directory" in str(error):
        subject = some(name for name in names if "~" in name) or "A path"
        return f"{subject} starts with a ~ that names no user's home folder. Give its absolute path."
    undecoded = [name for name in names if any("\udc80" <= letter <= "\udcff" for letter in name)]
    if undecoded and not isinstance(error, OSError):
        return f"{os.fsencode(undecoded[0])!r} is not UTF-8, which a library needs ({error}). Rename it."
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Only a GPU's allocator has a type for it. The CPU's, cuBLAS and cuSOLVER say so in a RuntimeError."""
    phrases = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
    is_torchs = type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in phrases)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_torchs)


def explained(function: Callable[P, T]) -> Callable[P, T]:
    """Report what the operating system refuses, and a path that cannot be used, as one of our errors."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (BrokenPipeError, RblnQuantError):
            raise
        except Exception as error:
            if trouble := _path_trouble(error, [*args, *kwargs.values()]):
                raise RblnQuantError(trouble) from error
            if is_out_of_memory(error):
                raise ResumableError(
                    "Memory ran out. Lower --seq-len or --max-memory, free some memory, or use another --device. "
                    "Any finished layers are kept."
                ) from error
            if not isinstance(error, OSError):
                raise
            subject = f"{error.filename}: " if error.filename else ""
            raise RblnQuantError(
                f"{subject}{error.strerror or error}. Check the path, its permissions and the disk's free space."
            ) from error

    return call
