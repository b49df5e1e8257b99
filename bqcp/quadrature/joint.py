# TRANSITIONAL
from bqcp.gp.fitting import gp_mode as surrogate_mode
from bqcp.quadrature.integrated import IntegratedGP as Surrogate
from bqcp.quadrature.integrated import JointKernel

__all__ = ["JointKernel", "Surrogate", "surrogate_mode"]
