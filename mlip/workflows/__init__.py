"""The jobs behind the commands, each put together from the packages below."""
