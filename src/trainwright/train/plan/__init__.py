"""What a `train` command would do, and all that stands in its way, before any rank starts."""

from trainwright.train.plan.build import make_plan, make_plan_in_child
from trainwright.train.plan.machine import Machine, usable_gpus
from trainwright.train.plan.survey import OFFLINE
from trainwright.train.plan.types import Plan, Request

__all__ = [
    "OFFLINE",
    "Machine",
    "Plan",
    "Request",
    "make_plan",
    "make_plan_in_child",
    "usable_gpus",
]
