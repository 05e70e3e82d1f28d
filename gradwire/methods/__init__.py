"""Every lossy decision: transforms, selectors, quantizers and budgets, and their codec strings.

A method is a frozen dataclass in a file of its own, and a name in `catalog.py`.
"""

from . import catalog  # noqa: F401  (so that codec strings can name the built-in methods)
