"""A Tesseral model of one layer, made fast for dynamics on a CPU. Start reading at tables.py."""
