"""Exact weights from a trainer to its replicas, through a folder or an object store.

revision = Publisher(url).publish(model.state_dict())
Subscriber(url, replica.state_dict()).update()
"""

from .errors import ConflictError, RankError, StoreError
from .publisher import Publisher
from .receiver import Receiver
from .revision import Revision, latest
from .subscriber import Subscriber

__all__ = ["Publisher", "Receiver", "Revision", "Subscriber", "latest"]
__all__ += ["ConflictError", "RankError", "StoreError"]
