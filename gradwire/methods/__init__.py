"""Every lossy decision: transforms, selectors, quantizers and budgets, and their codec strings.

A method is a frozen dataclass in a file of its own, and one line in `registry.py`.
"""
