"""Run any Tesseral model in C++, on a CPU. Start reading at engine.py, and then at engine.h."""
