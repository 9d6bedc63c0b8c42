"""The operations that make packed training fast. They need torch, and `cross_entropy` needs Triton.

Where a function takes `native`, True asks for a kernel that only a GPU has, and False for plain torch.
"""
