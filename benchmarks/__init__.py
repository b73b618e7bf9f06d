"""Scripts behind the figures in doc/benchmarks.md. Run each as `python -m benchmarks.NAME`."""
