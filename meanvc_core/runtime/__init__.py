"""Runs model bundles on ONNX Runtime. Never imports PyTorch."""

import os

# ONNX Runtime reports to its maker unless this is set by the time that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
