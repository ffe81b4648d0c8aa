import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import calls, live, requests, soak
from benchmarks.measures import Bench
from meanvc_core.audio.reading import find_audio, read_path
from meanvc_core.presets import FOLDER

BENCHMARKS = {
    run.__name__: run
    for run in (
        requests.start,
        requests.enrolment,
        requests.files,
        requests.listing,
        live.first_audio,
        live.one_stream,
        live.forty_streams,
        live.knee,
        live.stall,
        live.bursts,
        live.long_stream,
        calls.webrtc,
        calls.lossy_call,
        calls.browser,
        soak.soak,
    )
}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
parser.add_argument("--speech", type=Path, default=FOLDER, help="a folder of recordings")
parser.add_argument("--soak-minutes", type=float, default=30)
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"no such benchmark: {', '.join(unknown)}")
speech = np.concatenate([read_path(path) for path in find_audio(options.speech)[:40]])
for name in options.names or BENCHMARKS:
    with tempfile.TemporaryDirectory() as scratch:
        for label, figure in BENCHMARKS[name](
            Bench(Path(scratch), options.speech, speech, options.soak_minutes)
        ):
            print(f"{label:<58}{figure}", flush=True)
