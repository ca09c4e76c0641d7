"""Everything that exists only to make XLA's code fast. None of it changes a result by more than rounding."""
