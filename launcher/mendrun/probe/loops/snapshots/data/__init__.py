"""Knows how far the job has come in its data, and takes a resumed job there.

| File | Job |
| --- | --- |
| `positions.py` | counts the draws from any iterator, and draws again |
| `passes.py` | keeps the random states that a pass over a DataLoader depends on |
| `workers.py` | keeps the random states of persistent workers |
| `skipping.py` | spares a resume the loading of batches that it only drops |
"""
