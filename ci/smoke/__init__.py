"""The GPU smoke test, which docs/gpu_smoke.md describes. It needs only Python's standard library."""
