"""Accuracy, speed and interval benchmarks. Run each as `python -m benchmarks.NAME`."""
