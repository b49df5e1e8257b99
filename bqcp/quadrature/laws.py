# TRANSITIONAL
from bqcp.quadrature.continuous import HALF_WIDTH
from bqcp.quadrature.continuous import MixtureMeasure as Mixture
from bqcp.quadrature.continuous import UniformMeasure as Box
from bqcp.quadrature.discrete import DiscreteMeasure as Discrete

__all__ = ["HALF_WIDTH", "Box", "Discrete", "Mixture"]
