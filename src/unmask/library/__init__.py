"""The models on disk and in memory.

`records.py` and `catalogue.py` import next to nothing, so that `unmask list` answers at once. `install.py` opens and
pulls models, `removal.py` deletes them, and `residents.py` leases them to a server's requests.
"""
