"""Run a Tesseral model of one layer from tables, for fast dynamics on a CPU. Start reading at tabulated.py."""
