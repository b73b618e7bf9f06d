"""Displays in the manner of scikit-learn's. Drawing needs matplotlib, from the `plot` extra."""

from skot.plot._regions import CoverageDisplay, RegionDisplay
from skot.plot._robust import LimitSearchDisplay, RiskCurveDisplay
from skot.plot._transport import ComparisonDisplay, TransportDisplay

__all__ = [
    "ComparisonDisplay",
    "CoverageDisplay",
    "LimitSearchDisplay",
    "RegionDisplay",
    "RiskCurveDisplay",
    "TransportDisplay",
]
