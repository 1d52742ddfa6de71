"""GRPO's rewards that run in Python: users' functions, and the comparison of numbers."""
