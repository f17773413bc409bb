"""Users' tables. `table.py` is the one reader, and the other files each know a format."""
