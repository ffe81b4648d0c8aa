"""ONNX Runtime, set up to be quick."""

from pathlib import Path

from onnxruntime import ExecutionOrder, InferenceSession, SessionOptions


def open_session(graph: Path, keep_memory: bool = True) -> InferenceSession:
    """A session on the calling thread alone: parallelism comes from one engine a core."""
    options = SessionOptions()
    options.intra_op_num_threads = 1
    options.execution_order = ExecutionOrder.PRIORITY_BASED  # a little quicker in batches
    options.log_severity_level = 3
    options.enable_cpu_mem_arena = options.enable_mem_pattern = keep_memory
    # The fused operator is several times slower than the two that it replaces.
    return InferenceSession(graph, options, disabled_optimizers=["SkipLayerNormFusion"])
