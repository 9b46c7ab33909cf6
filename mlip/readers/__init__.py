"""From files to frames with their own keys and units. formats.py lists the readers."""
