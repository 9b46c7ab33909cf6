"""Read files into frames with their own keys and units. formats.py lists the readers."""
