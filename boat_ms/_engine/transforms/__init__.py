"""Compiles and transforms functions of Tensors and Parameters, and checks them."""
