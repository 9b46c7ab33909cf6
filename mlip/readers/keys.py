from mlip.readers.labels import is_label_key, spelling_of  # noqa: F401
