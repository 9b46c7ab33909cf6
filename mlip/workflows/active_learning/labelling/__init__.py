"""Have frames labelled, here or elsewhere, and judge the labels."""
