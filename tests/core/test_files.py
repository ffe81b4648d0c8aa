import io
from concurrent.futures import Future

import numpy as np
import pytest
from numpy.testing import assert_allclose

from meanvc_core.audio import segments
from meanvc_core.audio.reading import open_recording, read_audio, read_path, refuse_if_long
from meanvc_core.audio.references import read_references
from meanvc_core.audio.writing import FORMATS, write_like
from meanvc_core.errors import BadAudioError, TooLargeError
from meanvc_core.offline import OfflineConverter
from tests.support import RATE, convert, lag_ms, noise, saved, spectral_distance, tone


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 96000])
@pytest.mark.parametrize("length", [100, 16001, 33333])
def test_output_has_the_sources_rate_and_length(rate, length):
    source, output = saved(noise(length / RATE), rate=rate), io.BytesIO()
    with open_recording(io.BytesIO(source), "source") as recording:
        write_like(recording, recording, output, "wav")
    assert len(output.getvalue()) > 44
    with open_recording(io.BytesIO(output.getvalue()), "output") as written:
        list(written)
    assert (written.rate, round(written.seconds_read * rate)) == (rate, round(length * rate / RATE))


@pytest.mark.parametrize("file_format", FORMATS)
def test_every_format_written_can_be_read(speech, file_format):
    output = io.BytesIO()
    with open_recording(io.BytesIO(saved(speech, rate=44100)), "source") as recording:
        write_like(recording, recording, output, file_format)
    again = read_audio(io.BytesIO(output.getvalue()), "output")
    assert 0 <= len(again) - len(speech) < 0.03 * RATE
    assert abs(lag_ms(speech, again[: len(speech)])) <= 1


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"Dear team,\n" * 50,
        b"RIFF",
        saved(tone(440, 1))[:44],
        b"\x89PNG\r\n\x1a\n" + bytes(99),
    ],
    ids=["empty", "text", "stub", "header only", "image"],
)
def test_what_is_not_audio_is_named(data):
    with pytest.raises(BadAudioError, match="'notes'"):
        read_audio(io.BytesIO(data), "'notes'")


def test_a_playlist_cannot_open_another_file(tmp_path):
    (tmp_path / "secret.wav").write_bytes(saved(tone(440, 1)))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile secret.wav\n")
    with pytest.raises(BadAudioError, match="not an audio file"):
        read_path(tmp_path / "list.wav")


@pytest.mark.parametrize(
    ("kind", "spoil", "share"),
    [
        (("mp3", "libmp3lame"), lambda data: data + bytes(5000), 1),
        (("mp3", "libmp3lame"), lambda data: data + data, 2),
        (("flac", "flac"), lambda data: data[: len(data) * 9 // 10], 0.9),
    ],
    ids=["padded", "joined", "cut off"],
)
def test_what_a_player_would_play_is_read(speech, kind, spoil, share):
    samples = read_audio(io.BytesIO(spoil(saved(speech, *kind))), "file")
    assert len(samples) == pytest.approx(share * len(speech), rel=0.06)


def test_clipping_in_one_channel_is_counted():
    left = tone(100, 1, amplitude=2).clip(-1, 1)
    data = np.column_stack([left, 0 * left]).astype("<f4").tobytes()
    header = saved(left, codec="pcm_f32le", layout="stereo")[: -len(data)]
    assert read_references([(io.BytesIO(header + data), "file")])[1] == pytest.approx(67, abs=2)


def test_a_file_with_nan_is_refused():
    data = saved(tone(440, 1), codec="pcm_f32le")[:-4] + np.float32("nan").tobytes()
    with pytest.raises(BadAudioError, match="NaN"):
        read_audio(io.BytesIO(data), "file")


def test_the_length_limit_counts_decoded_audio():
    with pytest.raises(TooLargeError, match="past 2 seconds"):
        read_audio(io.BytesIO(saved(np.zeros(3 * RATE), "flac", "flac")), "file", max_seconds=2)


@pytest.mark.parametrize("form", [("flac", "flac"), ("mp3", "libmp3lame"), ("wav", "pcm_s16le")])
def test_a_long_file_is_known_without_decoding_it(form):
    file = io.BytesIO(saved(noise(8), *form))
    refuse_if_long(file, "file", max_seconds=8)
    assert len(read_audio(file, "file")) == 8 * RATE
    file.seek(0)
    with pytest.raises(TooLargeError, match="past 6 seconds"):
        refuse_if_long(file, "file", max_seconds=6)


@pytest.mark.parametrize("cores", [1, 3])
def test_segments_join_exactly_and_only_a_few_are_held(fast, cores):
    audio, read, ahead = noise(400), [0], []

    def blocks():
        for block in np.split(audio, 400):
            read[0] += len(block)
            yield block

    def delay_only(chunks, seed):
        future = Future()
        future.set_result(np.roll(chunks, fast.lag_samples))
        return future

    made, written = [], 0
    for block in segments.convert_blocks(blocks(), delay_only, fast, None, cores):
        made.append(block)
        written += len(block)
        ahead.append(read[0] - written)
    assert_allclose(np.concatenate(made), audio, atol=1e-7)
    assert max(ahead) <= (cores + 1) * segments.LONGEST + 2 * RATE


def test_a_long_file_sounds_as_a_stream_does_on_any_number_of_cores(
    model, engine, timbres, speech, fast
):
    audio = np.tile(speech, 7)

    def converted(cores):
        with OfflineConverter(model, fast, cores) as converter:
            return np.concatenate(list(converter.convert([audio], timbres["lark"], seed=0)))

    on_two = converted(2)
    assert np.array_equal(on_two, converted(1))
    streamed, reseeded = (convert(engine, timbres["lark"], audio, fast, seed=s) for s in (0, 1))
    around_the_cut = slice(50 * RATE, None)
    chance = spectral_distance(streamed[around_the_cut], reseeded[around_the_cut])
    assert spectral_distance(on_two[around_the_cut], streamed[around_the_cut]) < 1.5 * chance
