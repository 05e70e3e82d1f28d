"""The caller's side: dtypes, arrays of any framework, `Sparse`, and what `like` expects."""
