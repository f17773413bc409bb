"""One module for each task, which `Settings.module` names.

It has a `Trainer` class, and the functions `evaluate(run, data)`, `predict(run, inputs)` and `export(run, target)`.
"""
