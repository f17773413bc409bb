"""The JAX backend. Code is traced once into a jaxpr, whose equations are then evaluated as the plan says."""
