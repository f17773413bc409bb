"""The commands behind every figure in results/: `python -m benchmarks --help`."""
