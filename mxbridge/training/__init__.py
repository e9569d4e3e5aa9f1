"""Training on several devices within a memory budget."""

from .micro import MicroBatcher
from .module import Module
from .plan import plan_memory

__all__ = ["MicroBatcher", "Module", "plan_memory"]
