"""The users of a meanvc deployment: callers, someone enrolling, and someone converting files."""

import io
import random
from functools import cache
from pathlib import Path

import numpy as np
from locust import HttpUser, User, between, constant, events, task
from locust.argument_parser import LocustArgumentParser

import objective
from call import Call
from meanvc_core.audio import pcm
from meanvc_core.audio.reading import find_audio, read_path
from meanvc_core.audio.resampler import Resampler
from meanvc_core.audio.writing import write_audio
from meanvc_core.presets import FOLDER, presets
from meanvc_core.units import SAMPLE_RATE, Samples

MAX_CLIPS, UPLOAD_SECONDS = 16, 10


@events.init_command_line_parser.add_listener
def add_options(parser: LocustArgumentParser) -> None:
    add = parser.add_argument
    add("--api-key", default="", env_var="MEANVC_API_KEY", is_secret=True)
    add("--speech", default=str(FOLDER), help="A folder of speech. By default, synthetic clips")
    add("--model", default="", help="By default, the server's first")
    add("--stream-profile", default="fast")
    add("--sample-rate", type=int, default=SAMPLE_RATE)
    add("--call-seconds", type=float, default=60, help="Calls last 0.5 to 1.5 times this")


@cache
def clips(folder: str) -> list[Samples]:
    """The longest recordings of a sample of the folder."""
    paths = find_audio(Path(folder))
    sample = [read_path(path) for path in paths[:: max(len(paths) // (2 * MAX_CLIPS), 1)]]
    return sorted(sample, key=len)[-MAX_CLIPS:]


@cache
def speech(folder: str, rate: int) -> bytes:
    samples = np.concatenate(clips(folder))
    if rate != SAMPLE_RATE:
        resample = Resampler(SAMPLE_RATE, rate, shift_samples=0)
        samples = np.concatenate([resample(part) for part in np.array_split(samples, 200)])
    return pcm.encode(samples, "pcm_s16le")


@cache
def uploads(folder: str) -> list[bytes]:
    files = [io.BytesIO() for _ in clips(folder)]
    for file, clip in zip(files, clips(folder), strict=True):
        write_audio(file, clip[: UPLOAD_SECONDS * SAMPLE_RATE], "wav")
    return [file.getvalue() for file in files]


@events.test_start.add_listener
def load_speech(environment, **_) -> None:
    """Done later, it would stall this process and be measured as the server's delay."""
    options = environment.parsed_options
    speech(options.speech, options.sample_rate)
    uploads(options.speech)


def conversion(options) -> dict[str, str]:
    chosen = {"voice": random.choice(list(presets())), "profile": options.stream_profile}
    return chosen | ({"model": options.model} if options.model else {})


class Caller(User):
    """Joins, speaks in 20 ms messages at real-time pace, leaves, and soon joins again."""

    wait_time = between(0.05, 0.25)

    @task
    def call(self) -> None:
        options = self.environment.parsed_options
        query = conversion(options) | {"sample_rate": options.sample_rate}
        seconds = options.call_seconds * random.uniform(0.5, 1.5)
        Call(self.environment, query).run(speech(options.speech, options.sample_rate), seconds)


class Uploader(HttpUser):
    abstract = True
    fixed_count = 1
    wait_time = constant(5)

    def on_start(self) -> None:
        self.client.headers.update(objective.credentials(self.environment))

    def upload(self) -> bytes:
        return random.choice(uploads(self.environment.parsed_options.speech))


class Enroller(Uploader):
    """Deletes each voice again, so that the deployment is left as it was."""

    @task
    def enrol(self) -> None:
        form = {"name": "load test", "consent": "true"}
        reply = self.client.post("/v1/voices", data=form, files={"files": self.upload()})
        if reply.ok and reply.status_code == 201:
            self.client.delete(reply.headers["Location"], name="/v1/voices/{voice_id}")


class FileConverter(Uploader):
    @task
    def convert(self) -> None:
        form = conversion(self.environment.parsed_options)
        self.client.post("/v1/convert", data=form, files={"audio": self.upload()})
