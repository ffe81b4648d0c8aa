"""Reads audio files a block at a time, through FFmpeg's libraries."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np

from meanvc_core.audio.pcm import checked, mix_down
from meanvc_core.errors import BadAudioError, TooLargeError
from meanvc_core.units import SAMPLE_RATE, Samples

LOWEST_RATE, HIGHEST_RATE = 4000, 384000
# Playlists and the like would make the decoder open other files or URLs.
SELF_CONTAINED = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,wv",
    "protocol_whitelist": "none",
}
SUFFIXES = re.compile(
    r"\.(wav|w64|flac|mp3|og[ga]|opus|m4a|mp4|mov|aac|web[ma]|mk[av]|aiff?|caf|au|amr|wma|wv)", re.I
)
MAX_BAD_PACKETS = 20  # tags between joined files, padding and a cut-off end make a few
FULL_SCALE = 0.985  # a little under 1, since resampling ripples a flat top
READABLE = "Send WAV, FLAC, MP3, Ogg, Opus, M4A or WebM."


class Recording:
    """An open audio file. Iterate it once, for blocks of 16 kHz mono."""

    def __init__(
        self, container: av.container.InputContainer, name: str, max_seconds: float
    ) -> None:
        if not container.streams.audio:
            raise BadAudioError(f"{name} has no audio track. {READABLE}")
        self._container, self._name, self._max_seconds = container, name, max_seconds
        self.stated_seconds = (container.duration or 0) / av.time_base
        self.seconds_read = 0.0
        self.clipped_samples = 0  # at 16 kHz, in the channel that has the most
        self._frames = self._decode()
        if (first := next(self._frames, None)) is None:
            raise BadAudioError(f"{name} holds no samples.")
        self._first, self.rate = first, first.sample_rate
        if not LOWEST_RATE <= self.rate <= HIGHEST_RATE:
            raise BadAudioError(
                f"{name} has a sample rate of {self.rate} Hz, "
                f"outside {LOWEST_RATE} to {HIGHEST_RATE}."
            )

    def __iter__(self) -> Iterator[Samples]:
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        try:
            for frame in itertools.chain([self._first], self._frames, [None]):
                for block in resampler.resample(frame):
                    interleaved = checked(np.asarray(block.to_ndarray()[0], np.float32))
                    channels = block.layout.nb_channels
                    clipped = np.flatnonzero(np.abs(interleaved) >= FULL_SCALE) % channels
                    self.clipped_samples += int(np.bincount(clipped).max(initial=0))
                    yield mix_down(interleaved, channels)
        except ValueError as error:
            raise BadAudioError(
                f"{self._name} has over 64 channels, or changes its rate or channels, at "
                f"{self.seconds_read:.1f} s. Save it again as mono or stereo."
            ) from error

    def _decode(self) -> Iterator[av.AudioFrame]:
        try:
            for frame in self._playable_frames():
                frame.pts = None  # recorders' clocks have jumps, which would be filled or cut
                self.seconds_read += frame.samples / frame.sample_rate
                if self.seconds_read > self._max_seconds:
                    raise _too_long(self._name, self._max_seconds)
                yield frame
        except av.FFmpegError as error:
            raise BadAudioError(
                f"{self._name} is damaged at {self.seconds_read:.1f} s: {error.strerror}."
            ) from error

    def _playable_frames(self) -> Iterator[av.AudioFrame]:
        bad_packets = 0
        for packet in self._container.demux(self._container.streams.audio[0]):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if (bad_packets := bad_packets + 1) > MAX_BAD_PACKETS:
                    raise

    def read(self) -> Samples:
        return np.concatenate([np.zeros(0, np.float32), *self])


@contextmanager
def open_recording(file: BinaryIO, name: str, max_seconds: float = math.inf) -> Iterator[Recording]:
    """`name` is how error messages refer to the file."""
    with _open_container(file, name) as container:
        yield Recording(container, name, max_seconds)


def refuse_if_long(file: BinaryIO, name: str, max_seconds: float) -> None:
    """By its packets, which is far quicker than decoding, and surer than a header."""
    with _open_container(file, name) as container, suppress(av.FFmpegError):  # decoding explains
        seconds = 0.0
        for stream in container.streams.audio[:1]:
            unit = float(stream.time_base or 0)
            for packet in container.demux(stream):
                seconds += min((packet.duration or 0) * unit, 1)  # more is a jump of the clock
                if seconds > max_seconds + 1:
                    raise _too_long(name, max_seconds)
    file.seek(0)


def _open_container(file: BinaryIO, name: str) -> av.container.InputContainer:
    try:
        return av.open(file, "r", container_options=SELF_CONTAINED, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise BadAudioError(f"{name} is not an audio file, or is cut short. {READABLE}") from error


def _too_long(name: str, max_seconds: float) -> TooLargeError:
    return TooLargeError(f"{name} runs past {max_seconds:.0f} seconds. Send a shorter part.")


def read_audio(file: BinaryIO, name: str, max_seconds: float = math.inf) -> Samples:
    with open_recording(file, name, max_seconds) as recording:
        return recording.read()


def read_path(path: Path, max_seconds: float = math.inf) -> Samples:
    with path.open("rb") as file:
        if not file.peek():
            raise BadAudioError(f"{path} is empty.")
        return read_audio(file, str(path), max_seconds)


def find_audio(folder: Path) -> list[Path]:
    """The recordings in and under a folder, less hidden ones such as macOS leaves."""
    found = list(_audio_under(folder, frozenset()))
    if not found:
        raise BadAudioError(f"{folder} holds no audio files.")
    return sorted(found)


def _audio_under(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Links to folders are followed, unless they lead in a circle."""
    above |= {folder.resolve()}
    for path in folder.glob("[!.]*"):
        if path.is_dir() and path.resolve() not in above:
            yield from _audio_under(path, above)
        elif SUFFIXES.fullmatch(path.suffix) and path.is_file():
            yield path
