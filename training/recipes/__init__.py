"""One module for each task, which `Settings.module` names.

It has a `Trainer` class, and the functions `evaluate`, `predict` and `export`, which take a run's `Config` first.
`common/study.py` reads and splits its data.
"""
