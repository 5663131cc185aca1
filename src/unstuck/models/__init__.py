"""Tokens in, tokens and log-probabilities out. Nothing here knows a task."""

import os

# torch's CPU matrix library keeps a kernel, with its buffers, for each of the last 1,024 shapes. Ragged batches
# rarely repeat one, and that cache grew to 4 GB beside a 4 MB model.
for _capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_capacity, "64")
