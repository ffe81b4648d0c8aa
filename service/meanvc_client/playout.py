"""Converted audio, filed by its place in the input and played a fixed time later."""

import threading


class Playout:
    """Places are in bytes. What has not come by its time is silence, so delay never builds up."""

    def __init__(self, delay: int, block: int, slack: int) -> None:
        """`delay` suits input in blocks up to `block`. A reader may be `slack` behind its time."""
        self.late = 0  # bytes that came after their time
        self._block, self._slack = block, slack
        self._next = self._due = -delay
        self._held = bytearray()  # from `_next` on
        self._lock = threading.Lock()

    def advance(self, size: int) -> None:
        """Input is the clock: so much more of it has been spoken."""
        with self._lock:
            # A block is read before its own audio can be back, so a longer one needs more delay.
            longer = max(size - self._block, 0)
            self._block += longer
            self._postpone(longer)
            self._due += size
            self._take(self._due - self._next - self._block - self._slack)

    def postpone(self, size: int) -> None:
        with self._lock:
            self._postpone(size)

    def write(self, place: int, audio: bytes) -> None:
        with self._lock:
            late = min(max(self._next - place, 0), len(audio))
            self.late += late
            if audio := audio[late:]:
                start = place + late - self._next
                self._held += bytes(max(start - len(self._held), 0))
                self._held[start : start + len(audio)] = audio

    def read(self, size: int) -> bytes:
        """A reader that is ahead of the input gets silence, and loses nothing."""
        with self._lock:
            return self._take(min(size, self._due - self._next)).ljust(size, b"\0")

    def _postpone(self, size: int) -> None:
        self._held[:0] = bytes(size)
        self._next -= size
        self._due -= size

    def _take(self, size: int) -> bytes:
        size = max(size, 0)
        audio = bytes(self._held[:size])
        del self._held[:size]
        self._next += size
        return audio
