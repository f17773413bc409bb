"""The backend on TensorFlow. Nothing outside `zoo.backend` imports it by this name."""
