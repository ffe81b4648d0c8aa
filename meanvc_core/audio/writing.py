"""Writes audio files a block at a time, through FFmpeg's libraries."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO, Literal, TypeAlias

import av
import numpy as np

from meanvc_core.audio.pcm import from_int16, to_int16
from meanvc_core.audio.reading import Recording
from meanvc_core.errors import BadRequestError
from meanvc_core.units import SAMPLE_RATE, Samples

FileFormat: TypeAlias = Literal["wav", "flac", "mp3", "ogg", "opus", "m4a", "webm"]

# Container, codec and media type.
FORMATS: dict[FileFormat, tuple[str, str, str]] = {
    "wav": ("wav", "pcm_s16le", "audio/wav"),
    "flac": ("flac", "flac", "audio/flac"),
    "mp3": ("mp3", "libmp3lame", "audio/mpeg"),
    "ogg": ("ogg", "libopus", "audio/ogg"),
    "opus": ("opus", "libopus", "audio/ogg"),
    "m4a": ("ipod", "aac", "audio/mp4"),
    "webm": ("webm", "libopus", "audio/webm"),
}


def write_audio(file: BinaryIO, samples: Samples, file_format: FileFormat) -> None:
    _write(file, [samples], file_format, SAMPLE_RATE, lambda: len(samples) / SAMPLE_RATE)


def write_like(
    source: Recording,
    blocks: Iterable[Samples],
    file: BinaryIO,
    file_format: FileFormat,
    rate: int | None = None,
) -> None:
    """Write 16 kHz `blocks` made from `source`, to exactly its length.

    The rate is `rate`, or else the nearest to the source's that the format can hold.
    """
    rates = av.Codec(FORMATS[file_format][1], "w").audio_rates or [rate or source.rate]
    if rate and rate not in rates:
        raise BadRequestError(f"{file_format} cannot hold {rate} Hz. Use one of {sorted(rates)}.")
    rate = rate or min(rates, key=lambda rate: abs(rate - source.rate))
    _write(file, blocks, file_format, rate, lambda: source.seconds_read)


def _write(
    file: BinaryIO,
    blocks: Iterable[Samples],
    file_format: FileFormat,
    rate: int,
    seconds: Callable[[], float],
) -> None:
    container_format, codec, _ = FORMATS[file_format]
    # Past 4 GB, a WAV file needs its 64-bit form.
    container = av.open(file, "w", container_format, container_options={"rf64": "auto"})
    try:
        stream = container.add_stream(codec, rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        written = 0
        for frame in _resampled(blocks, rate, seconds):
            frame.pts, written = written, written + frame.samples
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    except BaseException:
        with suppress(av.FFmpegError, OSError):  # on a full disk, this would hide the cause
            container.close()
        raise
    container.close()


def _resampled(
    blocks: Iterable[Samples], rate: int, seconds: Callable[[], float]
) -> Iterator[av.AudioFrame]:
    resampler, made = av.AudioResampler("s16", rate=rate), 0
    for block in blocks:
        for frame in resampler.resample(_frame(block, SAMPLE_RATE)):
            made += frame.samples
            yield frame
    # Two resamplings can miss the length by a sample, which is known only now.
    held = [from_int16(frame.to_ndarray()[0]) for frame in resampler.resample(None)]
    if (missing := round(seconds() * rate) - made) > 0:
        yield _frame(np.concatenate([*held, np.zeros(missing, np.float32)])[:missing], rate)


def _frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(to_int16(samples)[None], "s16", "mono")
    frame.sample_rate = rate
    return frame
