"""The graph: nodes, primitives with their rules, and transformations. It needs only NumPy."""
