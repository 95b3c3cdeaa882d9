"""`torch.ops.valid`, which importing this package registers.

registration -> checks, backends -> triton_kernels | cpp | definition
"""

from valid_ext.op import registration  # noqa: F401
