"""What a learner is, and how the library calls one."""
