"""The constructors of problems, which check what users give them."""
