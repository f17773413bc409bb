"""From a trace and a policy to a plan. All three are plain data, so nothing here imports Keras or a backend."""
