"""Check whether a real job would work on this machine. Start reading at examination.py."""
