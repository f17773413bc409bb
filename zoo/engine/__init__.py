"""Recording a model's code as a trace, and applying a plan to it: replays, and loops over tiles."""
