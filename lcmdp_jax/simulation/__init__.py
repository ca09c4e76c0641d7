"""The one compiled loop, in which a learner plays a problem and is scored against the truth."""
