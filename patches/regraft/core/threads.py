"""What rollouts and accelerate's collectives ask, to learn whether they run in the prefetch thread."""

import threading


class _Thread(threading.local):
    is_background = False
    channel: object = None  # a SideChannel, in the prefetch thread of a run with several ranks


thread = _Thread()
