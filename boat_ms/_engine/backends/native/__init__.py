"""Turns a graph into MindSpore source made of forward kernels, and runs it."""
