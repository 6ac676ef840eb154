"""Which utterances share a batch, on which rank, at which step. Depends on NumPy alone."""

from lengthwise.data.planning.budget import Budget
from lengthwise.data.planning.mixing import Shares
from lengthwise.data.planning.plan import Plan
from lengthwise.data.planning.planner import Planner

__all__ = ["Budget", "Plan", "Planner", "Shares"]
