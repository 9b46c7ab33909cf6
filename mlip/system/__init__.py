"""This package deals with the machine and the process: files, locks, signals, memory, devices and launchers."""
