"""scripts/test has every Python run this first.

A third of the time to import PyTorch and end goes into looking for garbage among its modules.
"""

import atexit
import gc

gc.set_threshold(1_000_000)
atexit.register(gc.freeze)
