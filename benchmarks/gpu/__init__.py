"""The networks of the GPU benchmarks, and how their steps are planned for a card or run on one."""
