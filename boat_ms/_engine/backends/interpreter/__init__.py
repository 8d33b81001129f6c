"""The backend that interprets a graph with NumPy."""
