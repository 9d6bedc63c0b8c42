"""The operations that make packed training fast. They need torch, and `cross_entropy` needs Triton."""

from internvl_kernels.attention import Boundaries, varlen_attention
from internvl_kernels.head_loss import weighted_head_loss

__all__ = ["Boundaries", "varlen_attention", "weighted_head_loss"]
