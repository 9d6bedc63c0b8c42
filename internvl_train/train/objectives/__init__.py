"""An objective turns a model and a pack into a loss. It knows nothing of ranks, sharding or clipping.

It is the one module that an engine wraps. A call from outside it would skip FSDP2's and ZeRO's hooks.
"""
