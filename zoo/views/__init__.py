"""A view is another object for the user's model. It shares the layers and weights, and runs a plan."""
