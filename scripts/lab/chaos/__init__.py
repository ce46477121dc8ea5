"""Strike an exact run with faults at seeded random moments. It must end in the unbroken run's hash."""

from lab.chaos.bucket import replace_nodes
from lab.chaos.checks import unbroken_hash
from lab.chaos.diloco import churn_diloco
from lab.chaos.features import combine_features
from lab.chaos.launch import strike_launch
from lab.chaos.nodes import churn_nodes
from lab.chaos.swarm import Swarm, churn_swarm

__all__ = [
    "Swarm",
    "churn_diloco",
    "churn_nodes",
    "churn_swarm",
    "combine_features",
    "replace_nodes",
    "strike_launch",
    "unbroken_hash",
]
