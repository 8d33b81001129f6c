"""Turns a user's loss into right derivatives that run as compiled MindSpore graphs.

MindSpore's own second derivatives are not used. A loss is recorded once (``tracing``) and restated
in a few primitives (``lowering``, ``primitives``) whose derivatives are again such primitives
(``autodiff``). Methods combine them as lazy arrays (``array``); what has piled up when a value is
read becomes one graph of forward kernels, which on the CPU are fused into C (``codegen``).

The package is internal: what users may rely on is exported by ``boat_ms`` and ``boat_ms.methods``.
"""
