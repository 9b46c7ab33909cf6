"""Run trained models. Start reading at engine.py and select.py."""
