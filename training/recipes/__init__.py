"""One module for each task, which `Settings.module` names.

It has a `Trainer` class, and the functions `evaluate`, `predict` and `export`, which take a run first.
"""
