"""The commands that measure a model: `zoo list`, `zoo compare` and `zoo max-batch`."""
