"""A workflow is the job behind a command, put together from the packages below it."""
