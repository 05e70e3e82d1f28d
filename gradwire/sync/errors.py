"""The errors of weight sync."""

import gradwire as gw


class StoreError(gw.CorruptError):
    """Files of the store are damaged or missing, and no others can take their place."""


class ConflictError(gw.GradwireError):
    """Another publisher has written to the store."""


class RankError(gw.GradwireError):
    """Another rank of a sharded publisher failed, and raises the cause itself."""

    rank: int = 0
