"""Callers over WebRTC. Each is a process of about 100 MB, so spread many over several machines."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import gevent
from locust import User, task
from locust.runners import STATE_SPAWNING

from call import CallFailedError
from locustfile import conversion, speech
from meanvc_core.units import SAMPLE_RATE
from objective import report

START_SECONDS = 2
SPEECH_BYTES = 10 * 2 * SAMPLE_RATE


class WebRTCCaller(User):
    @task
    def keep_calling(self) -> None:
        options = self.environment.parsed_options
        query = conversion(options)
        script = Path(__file__).with_name("webrtc_caller.py")
        with subprocess.Popen(
            [sys.executable, script, self.host, json.dumps(query), str(options.call_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"MEANVC_API_KEY": options.api_key},
        ) as caller:
            try:
                self._let_processes_start()
                audio = speech(options.speech, SAMPLE_RATE)
                start = 2 * random.randrange(max(len(audio) - SPEECH_BYTES, 2) // 2)
                caller.stdin.write(audio[start : start + SPEECH_BYTES])
                caller.stdin.close()
                for line in caller.stdout:
                    self._report(*json.loads(line))
                raise RuntimeError("The WebRTC caller's process ended.")
            finally:
                caller.terminate()

    def _let_processes_start(self) -> None:
        """Each takes a core for a second, which calls would measure as the server's delay."""
        while self.environment.runner.state == STATE_SPAWNING:
            gevent.sleep(0.1)
        gevent.sleep(START_SECONDS * random.uniform(1, 2))

    def _report(self, name: str, seconds: float | None, failure: str | None) -> None:
        options = self.environment.parsed_options
        if name == "delay" and 1000 * seconds > options.playout_ms:
            failure = "underrun"
        report(self.environment, "RTC", name, seconds, failure and CallFailedError(failure))
