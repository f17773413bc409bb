"""The engine: exact recomputation for any Keras layer. It knows no architecture."""
