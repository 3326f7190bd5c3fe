"""The checks of ci/null_gpu. They take their models and inputs from the smoke test."""
