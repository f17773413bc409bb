"""From a policy to a plan: what each layer costs, and where to cut."""
