"""One writer at a time on a store: a file lock on disk, and a lease on object storage."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from dfactor.store.location import Location

_PAUSE = 0.05


class BusyError(OSError):
    """Another run holds the store."""


@contextmanager
def locked(place: Location, seconds: float) -> Iterator[Callable[[], None]]:
    """Yields a function to call before each write, which raises if the hold was lost."""
    if not place.local:
        with _leased(place, seconds) as renew:
            yield renew
        return
    path = Path(place.sibling("lock").path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise BusyError(f"Another run is using {place}") from None
        with held:  # The system frees it if this process is killed.
            # Whoever had the lock before may have deleted its file since it was opened here.
            if not path.exists() or not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                raise BusyError(f"Another run is using {place}")
            try:
                yield lambda: None
            finally:
                with suppress(OSError):
                    path.unlink()


@contextmanager
def locked_in_turn(place: Location, seconds: float) -> Iterator[Callable[[], None]]:
    """As `locked`, after waiting for whoever holds it."""
    with ExitStack() as stack:
        while True:
            try:
                guard = stack.enter_context(locked(place, seconds))
                break
            except BusyError:
                time.sleep(_PAUSE)
        yield guard


@contextmanager
def _leased(place: Location, seconds: float) -> Iterator[Callable[[], None]]:
    """Leases are numbered, and the highest rules. An expired one is never deleted to make room,
    since two runs could both do that: whoever creates the next number has it."""
    folder, busy = place.sibling("leases"), BusyError(f"Another run is using {place}")

    def numbers() -> list[int]:
        return sorted(int(name) for name in folder.files() if name.isdigit())

    def expiry() -> bytes:
        return repr(time.time() + seconds).encode()

    def renew() -> None:
        if numbers()[-1] != number:
            raise BusyError(f"This run outlived its lease on {place}, and another has taken over")
        lease.write(expiry())

    earlier = numbers()
    number = max(earlier, default=0) + 1
    lease = folder / str(number)
    try:
        if earlier and float((folder / str(earlier[-1])).read()) > time.time():
            raise busy
        place.fs.pipe_file(lease.path, expiry(), mode="create")
    except (FileExistsError, FileNotFoundError):
        raise busy from None
    try:
        renew()
        for old in earlier:
            with suppress(FileNotFoundError):
                place.fs.rm_file((folder / str(old)).path)
        yield renew
    finally:
        lease.write(b"0")
